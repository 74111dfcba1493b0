#!/bin/sh
# Builds the shim and cgward of the commit in previous-release.commit into the current directory.
set -eu
recipes=$(dirname "$0")
target=x86_64-unknown-linux-musl
trap 'rm -rf checkout' EXIT

mkdir checkout
git -C "$recipes/../.." archive --output "$PWD/checkout/source.tar" "$(cat "$recipes/previous-release.commit")"
tar -C checkout -xf checkout/source.tar
cargo build --locked --manifest-path checkout/Cargo.toml --target-dir checkout/target \
    --target $target --profile lab
cp checkout/target/$target/lab/cgward checkout/target/$target/lab/containerd-shim-cgward-v2 .
