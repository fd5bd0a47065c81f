# Pushing a tag such as v0.1.0 publishes the binaries, packages, image and chart under this repository's name.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  check:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v4
      - id: names
        name: Check that the tag, the crate and the chart agree
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" deploy/helm/vipd/Chart.yaml
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "image=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"
      - run: sudo apt-get update && sudo apt-get install -y protobuf-compiler libprotobuf-dev
      - run: rustup default 1.95
      - run: cargo test --locked --features etcd --lib
      - name: Build the Containerfile
        run: |
          docker build -f deploy/image/Containerfile -t localhost/vipd:check .
          docker run --rm localhost/vipd:check --version

  build:
    needs: check
    strategy:
      matrix:
        include:
          - { architecture: amd64, runner: ubuntu-24.04 }
          - { architecture: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
      VERSION: ${{ needs.check.outputs.version }}
      DEFAULT_IMAGE: ${{ needs.check.outputs.image }}:${{ needs.check.outputs.version }}
      DEBFULLNAME: ${{ github.repository_owner }}
      DEBEMAIL: ${{ github.repository_owner }}@users.noreply.github.com
    steps:
      - uses: actions/checkout@v4
      # On Debian 12, as a package needs a glibc at least as new as the one that it was built with.
      - name: Build the package, the static binary and the image
        run: |
          cat >"$RUNNER_TEMP/build" <<'END'
          apt-get update && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev dpkg-dev
          deploy/deb/build --architecture "$ARCHITECTURE" --output dist
          binary=$(deploy/image/compile --architecture "$ARCHITECTURE")
          cp "$binary" "dist/vipd-$VERSION-linux-$ARCHITECTURE"
          deploy/image/build --binary "$binary" --tag "$DEFAULT_IMAGE-$ARCHITECTURE" \
            --output "dist/vipd-image-$VERSION-$ARCHITECTURE.tar"
          END
          docker run --rm --volume "$PWD:/source" --volume "$RUNNER_TEMP/build:/build" --workdir /source \
            --env ARCHITECTURE --env VERSION --env DEFAULT_IMAGE --env DEBFULLNAME --env DEBEMAIL \
            rust:1.95-bookworm bash -e /build
      - name: Try them
        run: |
          sudo apt-get install -y ./dist/*.deb
          vipd --version
          docker load --input dist/vipd-image-*.tar
          docker run --rm "$DEFAULT_IMAGE-$ARCHITECTURE" manifest pod --vip 192.0.2.100 | grep -F "$DEFAULT_IMAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: dist

  publish:
    needs: [check, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      IMAGE: ${{ needs.check.outputs.image }}
      VERSION: ${{ needs.check.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Push one image for both architectures
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for architecture in amd64 arm64; do
            docker load --input "dist/vipd-image-$VERSION-$architecture.tar"
            docker push "$IMAGE:$VERSION-$architecture"
          done
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION-amd64" "$IMAGE:$VERSION-arm64"
      - name: Push the chart, which names that image
        run: |
          sed -i "s|repository: localhost/vipd|repository: $IMAGE|" deploy/helm/vipd/values.yaml
          helm package deploy/helm/vipd --destination dist
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "dist/vipd-$VERSION.tgz" "oci://$IMAGE/charts"
      - name: Publish the release
        run: |
          (cd dist && sha256sum vipd* >SHA256SUMS)
          [[ $VERSION != *-* ]] || flags=(--prerelease)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "${flags[@]}" dist/*
