name: publish a staged bundle

on:
  workflow_dispatch:
    inputs:
      repository:
        description: owner/name on the Hub
        required: true
      compile:
        description: Compile with Xcode, in place of any .mlmodelc that the portable compiler wrote
        type: boolean
        default: true
      runner:
        description: >-
          The runner's label. Default: a Mac of your own with Apple silicon. GitHub's are virtual
          and have no Neural Engine, so push refuses their replay of a graph that asks for one

permissions:
  contents: read

concurrency: publish-${{ inputs.repository }}

jobs:
  publish:
    runs-on: ${{ inputs.runner || fromJSON('["self-hosted", "macOS", "ARM64"]') }}
    timeout-minutes: 180
    env:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      REPOSITORY: ${{ inputs.repository }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          activate-environment: true
      - run: uv pip install --constraint constraints.txt ./packages/bundle-spec
      - run: coreml-bundle pull "$REPOSITORY@staging" --out dist/staged
      - if: inputs.compile
        run: coreml-bundle compile dist/staged --compiler apple
      - run: coreml-bundle replay dist/staged --engine coreml --repeat 100 --record
      - run: coreml-bundle push dist/staged "$REPOSITORY"
