name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The release layer builds an earlier commit.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo xtask dist --arch amd64,arm64
      - run: cargo xtask publish "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
