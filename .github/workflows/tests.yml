name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: .ci/constraints.txt
      - name: Install clang, for the Metal checker
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends clang-19
      - name: Prefer torch's CPU build, since the CUDA one fills the disk
        if: runner.os == 'Linux'
        run: echo "PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu" >> "$GITHUB_ENV"
      - run: make lint
        if: matrix.os == 'ubuntu-24.04'
      - run: make test
      - name: The slower tier, weekly and on request
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: make test-exhaustive
      - run: .venv/bin/arrayattn info

  windows:
    runs-on: windows-2025
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint .ci/constraints.txt --editable ".[train]" pytest
      - run: arrayattn info
      - run: pytest -q tests/cpu tests/core/test_package.py tests/training/test_runs.py
