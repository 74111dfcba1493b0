#!/bin/sh
# Builds youki at version $2 into the current directory. It links to this machine's C library and
# libseccomp, so it needs a guest whose own are no older.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=1 cargo install --locked --quiet \
    --root "$work" --target-dir "$work/target" --features systemd,v2,seccomp "youki@$2"
mv "$work/bin/youki" .
