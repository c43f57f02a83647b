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
      options: --privileged --cgroupns=host --init
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          # The release layer builds an earlier commit.
          fetch-depth: 0
          persist-credentials: false
      # The runner's user owns the workspace, and checkout trusts it only for its own steps.
      - run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          git config --global --add safe.directory "$GITHUB_WORKSPACE/.git"
      - uses: mamba-org/setup-micromamba@v3
      - run: cargo xtask lint
      - run: cargo xtask build-ebpf --check
      - run: cargo xtask test --all
      - run: cargo xtask demo
