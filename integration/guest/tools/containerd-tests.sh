#!/bin/sh
# Prepares the node for containerd's own suites: stand-ins for their images, a registry inside the
# guest for the one that they insist on pulling, and the default configuration that they expect.
set -eu
busybox=ghcr.io/containerd/busybox:1.36
path='"Env":["PATH=/bin"]'
lab-import-image /lab/busybox "{$path,\"Cmd\":[\"sh\"]}" $busybox
lab-import-image /lab/busybox \
    "{$path,\"Cmd\":[\"sh\",\"-c\",\"trap exit TERM INT; sleep 2000000000 & wait\"]}" lab.test/pause:1

cd /lab/containerd-tests
echo 'pause = "lab.test/pause:1"' >images.toml
ln -s "$PWD/runc-fp" /usr/local/bin/

echo '127.0.0.1 ghcr.io' >>/etc/hosts
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=ghcr.io \
    -addext subjectAltName=DNS:ghcr.io -keyout registry.key -out /etc/ssl/certs/registry.pem 2>/dev/null
cat >registry.yml <<YAML
version: 0.1
storage: {filesystem: {rootdirectory: /var/lib/lab-registry}}
http:
  addr: 127.0.0.1:443
  tls: {certificate: /etc/ssl/certs/registry.pem, key: $PWD/registry.key}
YAML
systemd-run --quiet --unit lab-registry docker-registry serve "$PWD/registry.yml"

cat >/etc/containerd/config.toml <<'TOML'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab.test/pause:1"
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d" }
TOML
systemctl restart containerd

until ss -Hltn 'sport = :443' | grep -q .; do sleep 1; done
ctr -n k8s.io images push --local $busybox >/dev/null
