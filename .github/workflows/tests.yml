name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  module:
    name: ${{ matrix.module }} alone, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        module: [progress, metrics, chunks, estimator]
        python: ["3.9", "3.15"]
    env:
      MODULE: ${{ matrix.module }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install this file's dependencies and the test tools
        run: |
          python -m pip install ".[$MODULE]" hypothesis pyte pytest pytest-timeout
          python -m pip uninstall --yes trainkit-modules
      - name: Remove the other files
        run: find . -maxdepth 1 -name 'trainkit_*.py' ! -name "trainkit_$MODULE.py" -delete
      - name: Test
        run: |
          python -m pytest "tests/trainkit_tests/$MODULE"
          python -m pytest tests/trainkit_tests/vendoring/test_{copies,public_names}.py -k "$MODULE"

  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  platform:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install torch numpy tqdm h5py zarr hypothesis pyte pytest pytest-timeout
      - name: Test the four files
        shell: bash
        run: python -m pytest tests/trainkit_tests/{progress,metrics,chunks,estimator}

  # Never for a pull request, whose code may be a fork's. As a pull request can also edit this
  # file, let only main's workflow use the runner: see docs/development.md.
  gpu:
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request' && github.ref == 'refs/heads/main'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make gpu
