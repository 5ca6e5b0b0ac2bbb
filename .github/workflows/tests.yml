name: tests

on:
  schedule:
    - cron: "17 4 * * 1"  # a dependency's new release can break an install with no commit here
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        # On macOS the `auto` engine is Core ML, and further tests compare it with `numpy`, and
        # Xcode's compiler with the portable one. GitHub's Macs are virtual: they have no Neural
        # Engine, so a pass there says nothing about one.
        os: [ubuntu-latest, macos-15]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install espeak-ng, and choose torch without CUDA
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update && sudo apt-get install --yes espeak-ng
          echo UV_TORCH_BACKEND=cpu >> "$GITHUB_ENV"
      - name: Install espeak-ng
        if: runner.os == 'macOS'
        run: brew install espeak-ng
      - run: uvx nox -s tests
      - run: uvx nox -s demo
      - run: uvx nox -s install-check -- --route path --route git --route wheel
      - run: uvx nox -s install-check -- --verify

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx nox -s lint
