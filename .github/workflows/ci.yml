name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/run

  oldest-versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - run: make test TORCH=torch==2.10.0

  macos-build:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-14, macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      TORCH_TILED_DEVICES: none
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build with Apple's compiler and SDK
        run: |
          make .venv/with-test
          .venv/bin/python -c "from torch_tiled import _C; assert _C.mps.objcxx == 'built'"
      - name: Test the CPU kernels and the planner
        run: .venv/bin/python -m pytest -q tests/backends/cpu tests/tiling/test_planner.py

  # The hosted runners' GPU is virtual and has no SIMD reductions, so most Metal kernels cannot pass
  # their self-check there. For a verdict that counts, name a real Mac in the variable MAC_RUNNER.
  macos-gpu:
    needs: macos-build
    runs-on: ${{ vars.MAC_RUNNER || 'macos-26' }}
    continue-on-error: ${{ !vars.MAC_RUNNER }}
    if: ${{ github.event_name != 'pull_request' || !vars.MAC_RUNNER }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make test
      - name: Check and time every route
        if: ${{ !cancelled() }}
        run: .venv/bin/python -m torch_tiled doctor --full
