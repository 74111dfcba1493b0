#!/bin/sh
# Builds containerd's Rust shim at version $2 into the current directory, as `cargo install` does for
# its users. It links to this machine's C library, so it needs a guest whose own is no older.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cargo install --locked --quiet --root "$work" --target-dir "$work/target" "containerd-runc-shim@$2"
mv "$work/bin/containerd-shim-runc-v2-rs" .
