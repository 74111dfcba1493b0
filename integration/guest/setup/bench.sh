#!/bin/sh
# The newest containerd and runc, and handlers named rust-systemd-RUNTIME for containerd's Rust shim.
ln -f /lab/containerd-2.4/* /usr/bin/
ln -f /lab/runc-1.5/runc /usr/sbin/runc
ln -f /lab/rust-shim/* /usr/local/bin/
for runtime in runc:runc runc14:runc-1.4 crun:crun wrapper:runc-wrapper; do
    cat <<TOML
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.rust-systemd-${runtime%:*}]
  runtime_type = "io.containerd.runc.v2"
  runtime_path = "/usr/local/bin/containerd-shim-runc-v2-rs"
  options = { SystemdCgroup = true, BinaryName = "${runtime#*:}" }
TOML
done >>/etc/containerd/config.toml
