apiVersion: v2
name: cgward
description: Watches the cgroup limits of containerd nodes, and on request installs the cgward handler
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.25.0-0"
