#!/bin/sh
# Bootstraps the Debian suite $1 into disk.img, vmlinuz and initrd.img in the current directory.
# $2 lists further packages.
set -eu
[ "$(id -u)" = 0 ] || exec sudo --preserve-env=http_proxy,https_proxy sh "$0" "$@"
trap 'rm -rf --one-file-system tree' EXIT

packages=systemd,systemd-sysv,dbus,udev,kmod,linux-image-cloud-amd64,util-linux,mount,procps
packages=$packages,containerd,runc,crun,containernetworking-plugins,iptables,iproute2
packages=$packages,busybox-static,inotify-tools,strace,jq,less,unattended-upgrades${2:+,$2}
# Debian 11 has no criu, and its security archive is no longer whole. Naming a mirror leaves that out.
mirror=
if [ "$1" = bullseye ]; then mirror=http://deb.debian.org/debian; else packages=$packages,criu; fi
# Testing's index expires within a week, so a caching mirror often has an expired one.
if [ "$1" = forky ]; then must_be_current=false; else must_be_current=true; fi

# The initramfs only has to mount a virtio disk; a small one unpacks quickly under emulation.
# shellcheck disable=SC2016 # mmdebstrap gives each hook the tree as $1
mmdebstrap --variant=apt --include="$packages" \
    --aptopt="Acquire::Check-Valid-Until $must_be_current" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt=force-unsafe-io \
    --essential-hook='mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"' \
    --essential-hook='printf "MODULES=list\nRESUME=none\n" >"$1/etc/initramfs-tools/conf.d/lab"' \
    --essential-hook='printf "virtio_pci\nvirtio_blk\next4\n" >"$1/usr/share/initramfs-tools/modules.d/lab"' \
    "$1" tree ${mirror:+"$mirror"}

cp tree/boot/vmlinuz-* vmlinuz
cp tree/boot/initrd.img-* initrd.img
mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 -d tree disk.img 6G
chmod a+r vmlinuz initrd.img disk.img
