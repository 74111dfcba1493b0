#!/bin/sh
# Puts the agent's peer $1 into the current directory.
set -eu
case $1 in
cadvisor)
    # Its program is no Go module that can be installed, and Debian 11 is the last to package it.
    mmdebstrap --mode=chrootless --variant=extract --include=cadvisor bullseye tree \
        http://deb.debian.org/debian
    mv tree/usr/bin/cadvisor .
    rm -rf tree
    ;;
below)
    # It needs libelf-dev and zlib1g-dev. Its eBPF program crashes Debian 12's default clang.
    CLANG=clang-19 cargo install --locked --quiet --root . --version 0.9.0 below
    mv bin/below .
    ;;
esac
