name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  systems:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - run: qtools demo
      - run: pip install ".[test]"
      - if: runner.os == 'Linux'
        run: .ci/run
      # The rest of the suite leans on TFLite Micro, /proc, or patches that reach a worker by fork.
      - run: pytest -n auto --portable tests/calibrate/data tests/calibrate/runtime/test_children.py tests/calibrate/runtime/test_isolation.py

  lowest-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: uv pip install --system --resolution lowest-direct ".[test]"
      - run: pytest -n auto
