name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  kubectl-plugin:
    strategy:
      matrix:
        include:
          - {runner: macos-15, target: aarch64-apple-darwin}
          - {runner: macos-15, target: x86_64-apple-darwin}
          - {runner: windows-2025, target: x86_64-pc-windows-msvc, suffix: .exe}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup target add ${{ matrix.target }}
      - run: cargo build --release --locked --package kubectl-cni_drain --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: target/${{ matrix.target }}/release/kubectl-cni_drain${{ matrix.suffix }}
          if-no-files-found: error

  release:
    needs: kubectl-plugin
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The release layer builds an earlier commit.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/download-artifact@v4
        with:
          path: target/foreign
      - run: cargo xtask dist --arch amd64,arm64
      - run: cargo xtask publish "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
