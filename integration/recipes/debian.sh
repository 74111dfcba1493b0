#!/bin/sh
# Bootstraps the Debian suite $1 into disk.img, vmlinuz and initrd.img in the current directory.
# $2 lists further packages.
set -eu
[ "$(id -u)" = 0 ] || exec sudo --preserve-env=http_proxy,https_proxy sh "$0" "$@"
trap 'rm -rf --one-file-system tree' EXIT

packages=systemd,systemd-sysv,dbus,udev,kmod,linux-image-cloud-amd64,util-linux,mount,procps
packages=$packages,containerd,runc,crun,containernetworking-plugins,iptables,iproute2
packages=$packages,busybox-static,inotify-tools,strace,jq,less,criu,unattended-upgrades${2:+,$2}

# The initramfs only has to mount a virtio disk; a small one unpacks quickly under emulation.
# shellcheck disable=SC2016 # mmdebstrap gives each hook the tree as $1
mmdebstrap --variant=apt --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt=force-unsafe-io \
    --essential-hook='mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"' \
    --essential-hook='printf "MODULES=list\nRESUME=none\n" >"$1/etc/initramfs-tools/conf.d/lab"' \
    --essential-hook='printf "virtio_pci\nvirtio_blk\next4\n" >"$1/usr/share/initramfs-tools/modules.d/lab"' \
    "$1" tree

cp tree/boot/vmlinuz-* vmlinuz
cp tree/boot/initrd.img-* initrd.img
mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 -d tree disk.img 6G
chmod a+r vmlinuz initrd.img disk.img
