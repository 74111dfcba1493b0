# With these values the chart only observes. docs/fleet.md explains each opt-in.

image:
  # The name inside the archive that `make dist` builds. Push that to your registry, and name it here.
  repository: localhost/cgward
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name of the containerd handler, and of its RuntimeClass.
handler: cgward
# The handler of the chart's own pods, which must run even if cgward's does not. While this is runc
# and install.setAsDefault is off, they use each node's default handler instead.
stockHandler: runc

install:
  # Copy both programs to each node, and add the handler to containerd's configuration.
  enabled: false
  # Restart containerd if that changed anything. Otherwise the handler waits for its next start.
  restartContainerd: false
  # Let the shim only record what it would repair or refuse.
  audit: false
  # Run pods without a runtimeClassName under cgward too.
  setAsDefault: false
  # The handler to clone. Empty for the node's default.
  fromHandler: ""
  binDir: /usr/local/bin
  # Remove the handler instead. For manifests that `helm template` rendered, which have no hook.
  remove: false

nri:
  # Check each container of the stock shim through NRI. containerd 2 needs no change for that.
  enabled: false
  # Repair and refuse, and not only record.
  enforce: false
  # Connect even during a container's stop, though no pod on the node starts until that has ended.
  noWait: false

repair:
  # Mend drifted containers and pods of every handler.
  enabled: false
  maxPerMinute: 30

events:
  # Publish causes as Kubernetes Events on the Pod, from a second container that has no privileges.
  enabled: false
  resources:
    requests: {cpu: 1m, memory: 8Mi}
    limits: {memory: 64Mi}

rollout:
  # How long a node's new pod must be ready before the next node's is replaced.
  minReadySeconds: 30
  # Let a release install or repair on several nodes that have no pod of it yet. Those start together.
  # `helm template` cannot see which nodes have one, so there the opt-ins need this.
  allAtOnce: false

runtimeClass:
  # auto: if install.enabled.
  create: auto
  # Schedule only onto nodes that the agent has labelled. auto: if Node Feature Discovery is installed.
  requireLabel: auto

agent:
  intervalSeconds: 60
  port: 9643
  # Also publish OOM kills, throttling and pids for each pod: up to twelve series a pod.
  podMetrics: false
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# Objects for the Prometheus Operator.
monitoring:
  podMonitor: false
  alerts: false
  labels: {}

# The hook of `helm uninstall`, which exists once install.enabled or nri.enabled has been set.
cleanup:
  kubectlImage: registry.k8s.io/kubectl:v1.34.3
  # For all nodes together. Give `helm uninstall` a --timeout as long.
  timeoutSeconds: 3600

# In place of the listed capabilities, for a security module that allows no less. Like any privileged
# pod, the agent's can then reset the node's cgroup2 mount options, such as memory_recursiveprot.
privileged: false
nodeSelector: {}
tolerations:
  - operator: Exists
priorityClassName: ""
podAnnotations: {}
