name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # .ci/run is written for Debian 12 with rustup and Python, which this image is.
    container: rust:1-bookworm
    timeout-minutes: 60
    env:
      # On the file system of .venv, uv links PyTorch's gigabytes and does not copy them.
      UV_CACHE_DIR: target/uv
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/run
