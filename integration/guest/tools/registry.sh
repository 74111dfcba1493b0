#!/bin/sh
# Serves these images, which containerd already has, from a registry inside the guest that answers
# under their hosts' names. Some tests of other suites pull an image even if it is there.
set -eu
mkdir /lab/registry
cd /lab/registry
hosts=$(printf '%s\n' "$@" | cut -d / -f 1 | sort -u | xargs)
echo "127.0.0.1 $hosts" >>/etc/hosts
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=lab \
    -addext "subjectAltName=DNS:$(echo "$hosts" | sed 's/ /,DNS:/g')" \
    -keyout key -out /etc/ssl/certs/registry.pem 2>/dev/null
cat >config.yml <<YAML
version: 0.1
storage: {filesystem: {rootdirectory: $PWD/images}}
http:
  addr: 127.0.0.1:443
  tls: {certificate: /etc/ssl/certs/registry.pem, key: $PWD/key}
YAML
systemd-run --quiet --unit lab-registry docker-registry serve "$PWD/config.yml"

# containerd reads the certificates that it trusts only once.
systemctl restart containerd
until ss -Hltn 'sport = :443' | grep -q .; do sleep 1; done
for image; do ctr -n k8s.io images push --local "$image" >/dev/null; done
