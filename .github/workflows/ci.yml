# This workflow is checked by actionlint, but it has never run on GitHub.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # The scripts install Debian 12's packages.
      image: rust:1.95-bookworm
      # The tests make namespaces, mounts and loop devices. A new loop device only appears in the
      # host's /dev. The tests' disk images go in /var/tmp, which should not be on an overlay.
      options: --privileged
      volumes:
        - /dev:/dev
        - /var/tmp
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # The checkout belongs to the runner's user, but the container runs as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: .ci/run

  build-release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: packaging/release "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - name: Check that the tag matches the version in Cargo.toml
        run: ls "dist/release/glowplug-${GITHUB_REF_NAME#v}-x86_64"
      - uses: actions/upload-artifact@v6
        with:
          name: release
          path: dist/release/
          if-no-files-found: error

  # Only this job can write to the repository, and it runs none of the project's code. It makes a
  # draft, which a maintainer then publishes.
  draft-release:
    needs: build-release
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: release
          path: release
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: >-
          gh release create "$GITHUB_REF_NAME" release/* --draft --verify-tag
          --title "glowplug ${GITHUB_REF_NAME#v}" --notes "CHANGELOG.md lists the changes."
