name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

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
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup target add ${{ matrix.target }}
      - run: cargo build --release --locked --package kubectl-cni_drain --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: target/${{ matrix.target }}/release/kubectl-cni_drain${{ matrix.suffix }}
          if-no-files-found: error

  release:
    needs: kubectl-plugin
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
      - uses: actions/download-artifact@v8
        with:
          path: target/foreign
      - run: cargo xtask dist --arch amd64,arm64
      # skopeo and Helm both read Docker's credentials.
      - run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          cargo xtask publish "$GITHUB_REF_NAME" "$REGISTRY/$GITHUB_REPOSITORY_OWNER"
        env:
          REGISTRY: ghcr.io
          GH_TOKEN: ${{ github.token }}
