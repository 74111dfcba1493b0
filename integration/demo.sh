#!/bin/sh
# The demo measures nothing, so it runs an unoptimized build. One build for the guest's target then
# serves the lab too, and each crate is compiled once.
set -eu
cd "$(dirname "$0")/.."

triple=x86_64-unknown-linux-musl
programs=${CARGO_TARGET_DIR:-target}/$triple/debug
echo '==> Compiling cgward and the lab'
began=$(date +%s)
cargo build --locked --target $triple --package cgward --package containerd-shim-cgward-v2 --package cgward-lab
echo "    ($(($(date +%s) - began)) s)"
exec "$programs/cgward-lab" demo --programs "$programs" --stop
