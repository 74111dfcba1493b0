#!/bin/sh
# A quiet Debian under systemd, with the agent and the pinned programs in place.
ln -s /lib/systemd/systemd /lab/pid1
echo lab >/etc/hostname
echo '127.0.0.1 localhost lab' >/etc/hosts
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
echo '/dev/vda / ext4 noatime 0 0' >/etc/fstab
printf '%s\n' overlay br_netfilter veth >/etc/modules-load.d/lab.conf

# Nothing may start by itself in the middle of a scenario.
for unit in apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
    e2scrub_reap.service fstrim.timer systemd-tmpfiles-clean.timer unattended-upgrades.service \
    getty.target systemd-firstboot.service; do
    ln -sf /dev/null "/etc/systemd/system/$unit"
done

# Under emulation, these take half the time of each reload, and a node needs none of them.
mkdir -p /etc/systemd/system-generators
for generator in /lib/systemd/system-generators/*; do
    case $generator in
    *fstab*) ;;
    *) ln -s /dev/null "/etc/systemd/system-generators/${generator##*/}" ;;
    esac
done

# Without default dependencies, the agent still answers while the node shuts down.
cat >/etc/systemd/system/lab-agent.service <<'UNIT'
[Unit]
DefaultDependencies=no
[Service]
ExecStart=/lab/agent/lab-agent
Restart=always
OOMPolicy=continue
TasksMax=infinity
LimitNOFILE=65536
UNIT
mkdir -p /etc/systemd/system/sysinit.target.wants
ln -s ../lab-agent.service /etc/systemd/system/sysinit.target.wants/

fallocate -l 256M /swap
chmod 600 /swap
mkswap /swap >/dev/null

ln -s /lab/crictl/crictl /usr/local/bin/crictl
ln -s /lab/runc/runc /usr/local/bin/runc-1.4
printf '#!/bin/sh\nexec runc "$@"\n' >/usr/local/bin/runc-wrapper
chmod +x /usr/local/bin/runc-wrapper
