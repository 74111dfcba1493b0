#!/bin/sh
# Unpacks Debian 13's QEMU, with its libraries, into the current directory, and writes `qemu`, which
# runs it. Before QEMU 8.1, an emulated guest with a host thread for each CPU can crash while its
# kernel patches its own code. Debian 12 and Ubuntu 22.04 have such a QEMU.
set -eu
mmdebstrap --mode=chrootless --variant=extract --include=qemu-system-x86 trixie tree
cat >qemu <<'END'
#!/bin/sh
usr=$(dirname "$0")/tree/usr
libraries=$usr/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$usr/bin/qemu-system-x86_64" \
    -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
END
chmod +x qemu
