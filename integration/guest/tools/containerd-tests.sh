#!/bin/sh
# Prepares the node for containerd's own suites: stand-ins for their images, a registry inside the
# guest for those that they insist on pulling, and the default configuration that they expect.
set -eu
cp -a /lab/busybox /lab/stand-in
cd /lab/stand-in

# A container's first process ignores SIGTERM unless it has a handler, and Debian's nc sets none.
rm bin/nc bin/passwd
printf '#!/bin/sh\ntrap "exit 143" TERM\nbusybox nc "$@" &\nwait $!\n' >bin/nc
printf '#!/bin/sh\ntrap exit TERM INT\nsleep 2000000000 &\nwait\n' >bin/pause
printf '#!/bin/sh\nexec sh "$@"\n' >bin/bash
chmod +x bin/nc bin/pause bin/bash
# Busybox's sleep ends early when a checkpoint interrupts it.
cp --remove-destination /usr/bin/sleep bin/
ldd /usr/bin/sleep | grep -o '/lib[^ ]*' | xargs cp -L --parents -t .
mkdir dev proc run sys
printf '%s::/:/bin/sh\n' daemon:x:1:1 sys:x:3:3 operator:x:37:37 >>etc/passwd
printf '%s\n' daemon:x:1: wheel:x:10:root operator:x:37: >>etc/group
# The tests of user namespaces look for a set-user-id bit here.
install -m 4755 /dev/null bin/passwd

ghcr=ghcr.io/containerd
pulled="$ghcr/busybox:1.36 $ghcr/volume-copy-up:2.2 $ghcr/volume-ownership:2.1"
# A test that starts a containerd of its own pulls that release's default sandbox image.
pauses='registry.k8s.io/pause:3.10 registry.k8s.io/pause:3.10.2'
path='"Env":["PATH=/bin"]'
# shellcheck disable=SC2086 # one name for each word
lab-import-image . "{$path,\"Cmd\":[\"sh\"]}" $pulled $ghcr/alpine:3.14.0
# shellcheck disable=SC2086 # one name for each word
lab-import-image . "{$path,\"Cmd\":[\"pause\"]}" lab.test/pause:1 $pauses

cd /lab/containerd-tests
echo 'pause = "lab.test/pause:1"' >images.toml
ln -s "$PWD/runc-fp" /usr/local/bin/
ln -s /usr/bin/containerd /usr/bin/containerd-shim-runc-v2 .

# Without these two, and without the NRI socket below, some tests skip themselves.
swapon /swap
mkdir /var/lib/containerd-test

cat >/etc/containerd/config.toml <<'TOML'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab.test/pause:1"
  drain_exec_sync_io_timeout = "10s"
[plugins."io.containerd.nri.v1.nri"]
  socket_path = "/var/run/nri-test.sock"
TOML
# A test of 2.4 sleeps 12 s and then expects a restarted container. The restart monitor looks every
# 10 s, which leaves an emulated node too little time. The suite's own containerd reads this file too.
mkdir -p /etc/containerd/conf.d
cat >/etc/containerd/conf.d/restart.toml <<'TOML'
version = 2
[plugins."io.containerd.internal.v1.restart"]
  interval = "5s"
TOML
mkdir -p /opt/cni
ln -s /usr/lib/cni /opt/cni/bin
# shellcheck disable=SC2086 # one name for each word
lab-serve-images $pulled $pauses
