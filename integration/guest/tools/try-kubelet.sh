#!/bin/sh
# Runs the kubelet with these flags until it is ready for pods, or has exited. Fails in the second
# case, and prints its last words.
: >/tmp/kubelet.log
kubelet --config /var/lib/kubelet/config.yaml --node-ip=10.0.2.15 "$@" >/tmp/kubelet.log 2>&1 &
kubelet=$!
while kill -0 $kubelet 2>/dev/null; do
    # The eviction manager starts only after the container manager has.
    if grep -q 'Eviction manager: starting control loop' /tmp/kubelet.log; then
        kill -9 $kubelet
        wait $kubelet || true
        exit 0
    fi
    sleep 0.5
done
tail -n 1 /tmp/kubelet.log | cut -c 1-400
exit 1
