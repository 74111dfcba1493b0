#!/bin/sh
# Starts a containerd for the user `tenant`, as nerdctl's rootless set-up does, and adds the command
# `as-rootless`, which runs its arguments in that containerd's namespaces.
set -eu
echo 'u tenant 1000 - /home/tenant /bin/sh' | systemd-sysusers -
echo tenant:100000:65536 | tee /etc/subuid >/etc/subgid
mkdir /home/tenant
cp -a /lab/busybox /home/tenant/rootfs
chown -R tenant: /home/tenant
loginctl enable-linger tenant
systemctl start user@1000.service

cat >/usr/local/bin/as-tenant <<'SH'
#!/bin/sh
export HOME=/home/tenant XDG_RUNTIME_DIR=/run/user/1000 DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1000/bus
exec setpriv --reuid 1000 --regid 1000 --init-groups "$@"
SH
cat >/usr/local/bin/as-rootless <<'SH'
#!/bin/sh
exec as-tenant nsenter --user --preserve-credentials --mount --target "$(cat /run/user/1000/rootless/child_pid)" "$@"
SH
chmod +x /usr/local/bin/as-*

printf 'version = 3\nroot = "/home/tenant/containerd"\ndisabled_plugins = ["%s", "%s"]\n' \
    io.containerd.grpc.v1.cri io.containerd.nri.v1.nri >/home/tenant/config.toml
# In its copy of /run, containerd's directory is at first a link to the system's.
as-tenant systemd-run --user --quiet --unit containerd --property Delegate=yes --property KillMode=mixed \
    rootlesskit --state-dir /run/user/1000/rootless --copy-up /etc --copy-up /run --propagation rslave \
    sh -c 'rm -f /run/containerd; exec containerd --config /home/tenant/config.toml'
until as-rootless ctr version >/dev/null 2>&1; do
    as-tenant systemctl --user is-active --quiet containerd
    sleep 1
done
