name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # The tests take Debian's kernels and packages, and make cgroups and namespaces.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --cgroupns=host
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The release layer builds an earlier commit.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo xtask lint
      - run: cargo xtask build-ebpf --check
      - run: cargo xtask test --all
      - run: cargo xtask demo
