#!/bin/sh
# Puts gVisor's runtime and its containerd shim into the current directory. The runtime is Debian
# 13's, whichever release this machine runs. Debian has no shim, so that is built from the source
# of the same month.
set -eu
as_root=
[ "$(id -u)" = 0 ] || as_root='sudo --preserve-env=http_proxy,https_proxy'

$as_root mmdebstrap --variant=extract --include=runsc --format=tar trixie - |
    tar --extract --strip-components 3 ./usr/bin/runsc
CGO_ENABLED=0 GOBIN=$PWD go install -trimpath -ldflags '-s -w' \
    gvisor.dev/gvisor/shim@v0.0.0-20240722211153-64c016c92987
mv shim containerd-shim-runsc-v1
