#!/bin/sh
# Installs the Debian packages and Rust components that the tests need, where they are missing.
set -eu

fail() {
    echo "setup: $1" >&2
    exit 1
}

[ "$(uname -sm)" = 'Linux x86_64' ] || fail "the lab needs Linux on x86-64, and this is $(uname -sm)"
command -v apt-get >/dev/null || fail 'the lab needs Debian or Ubuntu, and this machine has no apt-get'
command -v rustup >/dev/null || fail 'rustup is missing; install Rust with it'
command -v go >/dev/null || fail 'go is missing; install Go 1.21 or later'

set --
for package in mmdebstrap debian-archive-keyring e2fsprogs shellcheck jq \
    gcc g++ libc6-dev libseccomp-dev pkg-config; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' $package 2>/dev/null) || true
    [ "$status" = installed ] || set -- "$@" $package
done
if [ $# -gt 0 ]; then
    echo "setup: installing $*"
    if [ "$(id -u)" = 0 ]; then as_root='env'; else as_root='sudo'; fi
    # An unrelated source that fails is no reason to stop: the install says if ours did.
    $as_root apt-get --quiet update || true
    $as_root DEBIAN_FRONTEND=noninteractive apt-get --quiet install --yes --no-install-recommends "$@"
fi

cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
target=x86_64-unknown-linux-musl
rustup target list --installed | grep -qx $target || rustup target add $target
