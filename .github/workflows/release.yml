# Publishes a release from a version tag such as v0.2.0: for amd64 and arm64, a tarball, a Debian
# package and a container image.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

env:
  RUST_VERSION: "1.95"

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: rustup default "$RUST_VERSION"
      - name: Compare the tag with the version in Cargo.toml
        run: |
          version=$(cargo metadata --no-deps --format-version 1 | jq -r '.packages[] | select(.name == "tagway") | .version')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, but the version is $version." >&2
            exit 1
          fi

  packages:
    needs: check
    strategy:
      matrix:
        # The binary needs a C library at least as new as its builder's, so these are old runners.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    env:
      MAINTAINER: ${{ vars.MAINTAINER || format('{0} <{1}+{0}@users.noreply.github.com>', github.actor, github.actor_id) }}
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: rustup default "$RUST_VERSION"
      - name: Build the tarball and the Debian package
        run: |
          make dist package
          mkdir packages
          cp target/tarball/*.tar.gz target/debian/*.deb packages/
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.runner }}
          path: packages
          if-no-files-found: error

  images:
    needs: check
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCH: ${{ matrix.arch }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - name: Build, try and push the image
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH"
          docker build --tag "$image" .
          docker run --rm "$image" --version
          echo "$GH_TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          docker push "$image"

  publish:
    needs: [packages, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - name: Join the two images under one tag
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}"
          version="${GITHUB_REF_NAME#v}"
          echo "$GH_TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          docker buildx imagetools create --tag "$image:$version" --tag "$image:latest" \
            "$image:$version-amd64" "$image:$version-arm64"
      - uses: actions/download-artifact@v4
        with:
          pattern: packages-*
          merge-multiple: true
          path: packages
      - name: Create the release
        working-directory: packages
        run: |
          sha256sum -- *.tar.gz *.deb >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- *
