#!/bin/sh
# Unpacks promtool or prometheus into the current directory. Installing its package could start a Prometheus.
set -eu
apt-get download "$1" 2>/dev/null || apt-get download prometheus
dpkg-deb --fsys-tarfile ./*.deb | tar --extract --strip-components 3 "./usr/bin/$1"
rm ./*.deb
