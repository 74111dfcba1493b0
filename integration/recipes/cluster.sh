#!/bin/sh
# Fetches one pinned part of the lab's cluster into the current directory.
set -eu
fetch() { micromamba create --yes --quiet --no-deps --prefix "$PWD/env" --channel conda-forge "$@"; }

case $1 in
control-plane)
    fetch kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16
    for program in etcd kube-apiserver kube-controller-manager kube-scheduler kubectl; do
        cp env/bin/$program .
    done
    ;;
keys)
    # One key serves every part. An elliptic one is cheap under emulation.
    # rustls takes no CA's certificate for a server's.
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 -subj /CN=lab \
        -addext basicConstraints=critical,CA:FALSE \
        -addext subjectAltName=IP:127.0.0.1,IP:10.0.2.15,IP:10.96.0.1 -keyout key.pem -out cert.pem
    ;;
helm)
    fetch kubernetes-helm=4.2.0
    cp env/bin/helm .
    ;;
esac
rm -rf env
