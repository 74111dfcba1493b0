#!/bin/sh
# containerd and critest load their own profiles. Compiling Debian's would take minutes under emulation.
ln -sf /dev/null /etc/systemd/system/apparmor.service
# A scenario that needs a registry starts its own.
ln -sf /dev/null /etc/systemd/system/docker-registry.service
