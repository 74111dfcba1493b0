#!/bin/sh
# Adds the node `second` to the cluster. As under kind, it is a container with its own systemd,
# containerd and kubelet. `on-second COMMAND` runs a command in it.
base=/lab/second root=/lab/second/root
mkdir -p $base/upper $base/work $root
mount -t overlay -o lowerdir=/,upperdir=$base/upper,workdir=$base/work overlay $root
# Through the overlay it would see what the first node writes, and containerd's overlays cannot lie on one.
cp -a --parents /etc /usr/local $base
for directory in etc usr/local var/lib/cgward var/lib/containerd var/lib/kubelet var/lib/cni var/log; do
    mkdir -p $base/$directory $root/$directory
    mount --bind $base/$directory $root/$directory
done
cp /var/lib/kubelet/config.yaml /var/lib/kubelet/kubeadm-flags.env $root/var/lib/kubelet/
sed -i 's/10.0.2.15/10.0.3.2/' $root/var/lib/kubelet/kubeadm-flags.env
sed -i 's/127.0.0.1/10.0.2.15/' $root/etc/kubernetes/admin.conf
sed -i 's/10.88.0.0/10.89.0.0/' $root/etc/cni/net.d/10-lab.conflist
echo second >$root/etc/hostname
echo '127.0.0.1 localhost second' >$root/etc/hosts
rm $root/etc/fstab $root/etc/machine-id $root/etc/systemd/system/sysinit.target.wants/lab-agent.service
systemd-id128 new >$root/etc/machine-id

ip netns add second
ip link add to-second type veth peer name eth0 netns second
ip address add 10.0.3.1/24 dev to-second
ip link set to-second up
ip route add 10.89.0.0/16 via 10.0.3.2
ip -n second address add 10.0.3.2/24 dev eth0
ip -n second link set eth0 up
ip -n second route add default via 10.0.3.1
ip netns exec second sysctl -q net.ipv4.ip_forward=1

cat >$base/init <<'SH'
#!/bin/sh -e
cd /lab/second/root
mount -t proc proc proc
# With a read-only /sys, systemd starts no udev.
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty kmsg; do cp -a /dev/$device dev/; done
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
pivot_root . mnt
umount --lazy /mnt
mount --make-rshared /
exec env -i container=lab /lib/systemd/systemd
SH

# unshare waits outside the node's cgroup, which may hold no process once it has children.
cat >$base/run <<'SH'
#!/bin/sh -e
group=/sys/fs/cgroup/machine.slice/second-node.service
mkdir $group/node
sed 's/[^ ]*/+&/g' $group/cgroup.controllers >$group/cgroup.subtree_control
exec unshare --pid --fork sh -ec "
    echo 0 >$group/node/cgroup.procs
    exec nsenter --net=/run/netns/second unshare --mount --uts --ipc --cgroup sh -e /lab/second/init"
SH
systemd-run --quiet --unit second-node --slice machine.slice --property Delegate=yes \
    --property DelegateSubgroup=outside --property TasksMax=infinity --property OOMPolicy=continue sh -e $base/run

cat >/usr/local/bin/on-second <<'SH'
#!/bin/sh -e
init=/sys/fs/cgroup/machine.slice/second-node.service/node/init.scope/cgroup.procs
first=$(sort -n $init | head -n 1)
echo $$ >$init
exec nsenter --target "$first" --all "$@"
SH
chmod +x /usr/local/bin/on-second
tries=0
until on-second ctr version >/dev/null 2>&1; do
    [ $((tries += 1)) -lt 60 ] || { journalctl -u second-node --no-pager; on-second ctr version; exit 1; }
    sleep 2
done
ctr -n k8s.io images export - lab.test/busybox:1 | on-second ctr -n k8s.io images import - >/dev/null
on-second systemctl start kubelet
