name: build from the real checkpoint

on:
  workflow_dispatch:
    inputs:
      model:
        description: The bundle to build and verify
        type: choice
        options: [zenz, moss-tts, gemma-ru, omnivoice, llm]
      version:
        description: The bundle's version
        default: 1.0.0
      repository:
        description: owner/name on the Hub, to push to its staging branch (optional)
      license_url:
        description: For omnivoice, where the text of the Meta Llama 3 licence is (push needs it)
      runner:
        description: The runner's label. Gemma needs 16 GiB of memory and 20 GB of disk, so a large one
        default: ubuntu-latest

permissions:
  contents: read

jobs:
  build:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    env:
      MODEL: ${{ inputs.model }}
      VERSION: ${{ inputs.version }}
      REPOSITORY: ${{ inputs.repository }}
      LICENSE_URL: ${{ inputs.license_url }}
      UV_TORCH_BACKEND: cpu
    steps:
      - name: Stop now if Gemma would fill the disk
        if: inputs.model == 'gemma-ru'
        run: |
          free=$(df -Pk . | awk 'NR == 2 { print int($4 * 1024 / 1e9) }')
          if [ "$free" -lt 20 ]; then
            echo "::error::Gemma needs 20 GB of disk, and this runner has $free. Choose a larger one."
            exit 1
          fi
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Build, validate, lint and verify
        run: |
          options=(--bundle-version "$VERSION")
          if [ -n "$LICENSE_URL" ]; then
            curl --fail --location --output license.txt --url "$LICENSE_URL"
            options+=(--license-file license.txt)
          fi
          uvx nox -s "build-$MODEL" -- "${options[@]}"
      - name: Push to the staging branch
        if: inputs.repository != ''
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          ".nox/build-$MODEL/bin/coreml-bundle" push "dist/$MODEL" "$REPOSITORY" --revision staging
