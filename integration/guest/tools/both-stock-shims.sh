#!/bin/sh
# Upgrades containerd to 2.3, and keeps the shim of 1.7 under handlers named old-systemd-RUNTIME.
old=/usr/local/bin/containerd-shim-runc-v2-1.7
cp /usr/bin/containerd-shim-runc-v2 $old
for runtime in runc:runc runc14:runc-1.4 crun:crun wrapper:runc-wrapper; do
    cat <<TOML
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.old-systemd-${runtime%:*}]
  runtime_type = "io.containerd.runc.v2"
  runtime_path = "$old"
  options = { SystemdCgroup = true, BinaryName = "$(command -v "${runtime#*:}")" }
TOML
done >>/etc/containerd/config.toml

# containerd 2.3 otherwise asks for every container's stats each second, and no shim is ever idle.
cat >>/etc/containerd/config.toml <<'TOML'
[plugins."io.containerd.cri.v1.runtime"]
  stats_collect_period = "24h"
TOML
lab-use-containerd-2
systemctl restart containerd
