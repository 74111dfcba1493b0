#!/bin/sh
# A control plane beside the kubelet, cut down to what the chart and the scenarios use.
here=/lab/control-plane keys=/lab/keys
tls="--tls-cert-file=$keys/cert.pem --tls-private-key-file=$keys/key.pem"
echo "$(cat /lab/token),admin,admin,system:masters" >/etc/kubernetes/tokens.csv
cat >/etc/kubernetes/admin.conf <<YAML
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: admin}}]
clusters: [{name: lab, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $keys/cert.pem}}]
users: [{name: admin, user: {token: "$(cat /lab/token)"}}]
YAML
printf '#!/bin/sh\nKUBECONFIG=/etc/kubernetes/admin.conf exec %s/kubectl "$@"\n' $here >/usr/local/bin/kubectl
chmod +x /usr/local/bin/kubectl

service() { # PROGRAM ARGUMENT...
    # Collecting garbage less often saves more time than anything else here.
    printf '[Service]\nEnvironment=GOGC=200\nExecStart=%s/%s\nRestart=always\nRestartSec=5\n' \
        $here "$*" >"/etc/systemd/system/$1.service"
}
service etcd --data-dir=/run/etcd --heartbeat-interval=1000 --election-timeout=5000 --logger=zap --log-level=error
# No controller here would take the taint off a new node.
service kube-apiserver --etcd-servers=http://127.0.0.1:2379 "$tls" --advertise-address=10.0.2.15 \
    --token-auth-file=/etc/kubernetes/tokens.csv --authorization-mode=RBAC --allow-privileged \
    --service-account-issuer=https://lab.test --service-account-key-file=$keys/cert.pem \
    --service-account-signing-key-file=$keys/key.pem --service-cluster-ip-range=10.96.0.0/24 \
    --kubelet-preferred-address-types=InternalIP --disable-admission-plugins=TaintNodesByCondition \
    --enable-priority-and-fairness=false --endpoint-reconciler-type=none --profiling=false \
    --etcd-count-metric-poll-period=0 --etcd-db-metric-poll-interval=0 --etcd-compaction-interval=0
client='--kubeconfig=/etc/kubernetes/admin.conf --leader-elect=false --secure-port=0'
service kube-scheduler "$client"
service kube-controller-manager "$client" --root-ca-file=$keys/cert.pem \
    --controllers=daemonset,deployment,replicaset,job,garbagecollector,serviceaccount,root-ca-cert-publisher

# The API server for the lab, and for pods in place of kube-proxy.
cat >/etc/systemd/system/kube-api.socket <<'UNIT'
[Socket]
ExecStartPre=ip address replace 10.96.0.1/32 dev lo
ListenStream=/run/kube-api.sock
ListenStream=10.96.0.1:443
UNIT
printf '[Service]\nExecStart=/usr/lib/systemd/systemd-socket-proxyd 127.0.0.1:6443\n' >/etc/systemd/system/kube-api.service

rm /etc/kubernetes/manifests/static.yaml
echo 'KUBELET_KUBEADM_ARGS="--node-ip=10.0.2.15 --kubeconfig=/etc/kubernetes/admin.conf --housekeeping-interval=30s"' \
    >/var/lib/kubelet/kubeadm-flags.env
# Without local storage isolation, the kubelet has no file system figures and serves no stats at all.
sed -Ei '/^(enableServer|authentication|shutdownGracePeriod|staticPodPath|localStorageCapacityIsolation):/d' \
    /var/lib/kubelet/config.yaml
cat >>/var/lib/kubelet/config.yaml <<YAML
authentication: {webhook: {enabled: false}, anonymous: {enabled: true}}
tlsCertFile: $keys/cert.pem
tlsPrivateKeyFile: $keys/key.pem
nodeLeaseDurationSeconds: 400
YAML
