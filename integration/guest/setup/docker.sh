#!/bin/sh
# Docker Engine on the node's containerd, with cgward as a named runtime, as docs/install.md has it.
mkdir -p /etc/docker
cat >/etc/docker/daemon.json <<'JSON'
{
  "live-restore": true,
  "runtimes": {
    "cgward": {"runtimeType": "io.containerd.cgward.v2", "options": {"SystemdCgroup": true}}
  }
}
JSON
