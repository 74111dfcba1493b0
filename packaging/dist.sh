#!/bin/sh
# Builds a release into dist/: dist.sh [ARCH...]. With no ARCH: amd64, and arm64 where rustup has it.
set -eu
cd "$(dirname -- "$0")/.."
target=${CARGO_TARGET_DIR:-target}
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)

for tool in rustup dpkg-deb rpmbuild jq; do
    command -v $tool >/dev/null && continue
    echo "dist: $tool is missing; this needs rustup and the packages dpkg, rpm and jq" >&2
    exit 1
done

has_target() {
    rustup target list --installed | grep -qx "$1" || rustup target add "$1"
}

if [ $# = 0 ]; then
    set -- amd64 arm64
    has_target aarch64-unknown-linux-musl || {
        echo 'dist: arm64 is LEFT OUT, because rustup cannot add its target' >&2
        set -- amd64
    }
fi

# Rust ships musl and a linker for it. Only the publisher has C code, which clang compiles for arm64.
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_MUSL_LINKER=rust-lld
# The man pages come from the build that runs here.
export CGWARD="$target/x86_64-unknown-linux-musl/release/cgward"
build() {
    has_target "$1"
    cargo build --locked --release --target "$1"
    # Apart, so that the features which it asks of shared crates do not get into the shim.
    cargo build --locked --release --target "$1" --package cgward-publisher
}
build x86_64-unknown-linux-musl

staged=$target/dist
rm -rf -- "$staged"
for arch; do
    case $arch in
    amd64) triple=x86_64-unknown-linux-musl ;;
    arm64)
        command -v clang >/dev/null || { echo 'dist: arm64 needs clang; install it' >&2 && exit 1; }
        triple=aarch64-unknown-linux-musl && build $triple
        ;;
    *) echo "dist: the architecture is '$arch'; give amd64 or arm64" >&2 && exit 64 ;;
    esac
    for format in tarball deb rpm; do
        "packaging/$format.sh" "$target/$triple/release" "$arch" "$staged"
    done
    deploy/image.sh "$target/$triple/release" "$arch" "$staged/cgward-$version-image-$arch.tar"
done
packaging/krew.sh "$version" "$staged"
(cd "$staged" && sha256sum -- cgward* >SHA256SUMS)
rm -rf dist
mv -- "$staged" dist
ls -l dist
