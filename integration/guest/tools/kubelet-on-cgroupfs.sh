#!/bin/sh
# Moves the `kubelet` node to the cgroupfs driver, a cgroupRoot of its own and an enforced
# reservation, with one static pod that has limits.
systemctl stop kubelet
crictl rmp --all --force >/dev/null
systemctl stop kubepods.slice
sed -i 's/SystemdCgroup = true/SystemdCgroup = false/' /etc/containerd/config.toml
systemctl restart containerd

# The kubelet wants all of its controllers in both cgroups, and systemd keeps them only for a unit that asks.
systemd-run --quiet --slice kube.slice --property Delegate=yes sleep infinity
mkdir /sys/fs/cgroup/custom

sed -i 's/^cgroupDriver: .*/cgroupDriver: cgroupfs/' /var/lib/kubelet/config.yaml
cat >>/var/lib/kubelet/config.yaml <<'YAML'
cgroupRoot: /custom
podPidsLimit: 500
kubeReserved: {memory: 200Mi}
kubeReservedCgroup: /kube.slice
enforceNodeAllocatable: [pods, kube-reserved]
YAML
cat >/etc/kubernetes/manifests/static.yaml <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: limited}
spec:
  hostNetwork: true
  containers:
    - {name: app, image: "lab.test/busybox:1", resources: {limits: {memory: 64Mi}}}
YAML
systemctl start kubelet
