groups:
  - name: cgward
    rules:
      - alert: CgwardLimitNotEnforced
        expr: cgward_findings{id=~"limit-lost|outside-pod", status="fail"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Containers or pods on {{ $labels.instance }} run without a limit that they asked for ({{ $labels.id }}).
          description: Run `cgward drift` on the node. It names each container and the remedy.

      - alert: CgwardLimitAtRisk
        expr: cgward_findings{id=~"reload-changes|unit-stale|unit-cannot-hold|drop-in-override|controller-disabled|device-revoked", status="fail"} > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Containers on {{ $labels.instance }} will lose a limit or a device when systemd reloads ({{ $labels.id }}).
          description: Run `cgward drift` on the node. It names each container and the remedy.

      - alert: CgwardCheckFailing
        expr: cgward_findings{id!~"nri-plugin|limit-lost|outside-pod|reload-changes|unit-stale|unit-cannot-hold|drop-in-override|controller-disabled|device-revoked", status="fail"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The check {{ $labels.id }} fails on {{ $labels.instance }}.
          description: Run `cgward doctor` on the node. It names the cause and the remedy.

      - alert: CgwardCheckUnknown
        expr: cgward_findings{status="unknown"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The check {{ $labels.id }} cannot be made on {{ $labels.instance }}.
          description: The agent's log says why.

      - alert: CgwardRefusing
        expr: increase(cgward_rule_actions_total{action="refused"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The rule {{ $labels.rule }} refuses containers or updates on {{ $labels.instance }}.
          description: Run `cgward events` on the node, or describe the pod.

      - alert: CgwardWouldRefuse
        expr: increase(cgward_rule_actions_total{action="would-refuse"}[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: Out of audit mode, the rule {{ $labels.rule }} would refuse containers or updates on {{ $labels.instance }}.
          description: Run `cgward events` on the node before you enforce.

      - alert: CgwardRepairAbandoned
        expr: cgward_findings{id="repair-abandoned", status="warn"} > 0
        labels: {severity: warning}
        annotations:
          summary: A limit on {{ $labels.instance }} does not hold when it is repaired.
          description: The agent's log names the container and the file. Stop whatever else writes it.

      # A container that reaches its own limit is its owner's matter, so these two leave that out.
      - alert: CgwardOomKilledByAncestor
        expr: increase(cgward_oom_kills_total{level=~"pod|qos|node"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, a container below its own memory limit was killed by one at the {{ $labels.level }} level.
          description: Run `kubectl cgward why POD`. `cgward tree` on the node shows the pods that had a kill.

      - alert: CgwardThrottledByAncestor
        expr: cgward_throttled_ratio{level!="container"} > 0.25
        for: 15m
        labels: {severity: info}
        annotations:
          summary: On {{ $labels.instance }}, a CPU limit at the {{ $labels.level }} level throttles a container.
          description: Run `kubectl cgward tree --node NODE`, then `kubectl cgward why POD`.

      - alert: CgwardPidsNearlyExhausted
        expr: cgward_pids_used_ratio > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, a limit on processes at the {{ $labels.level }} level is nearly reached.
          description: Run `kubectl cgward tree --node NODE`, then `kubectl cgward why POD`.

      - alert: CgwardAncestorDrifted
        expr: cgward_drifted_cgroups{level!="container"} > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: On {{ $labels.instance }}, a cgroup at the {{ $labels.level }} level is not as the kubelet set it.
          description: Run `kubectl cgward drift --node NODE`. It names each cgroup and the remedy.

      - alert: CgwardNriDisconnected
        expr: cgward_nri_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The NRI plugin on {{ $labels.instance }} is not connected, so containers start unchecked.
          description: Run `cgward doctor` on the node. It says whether NRI is off.

      - alert: CgwardNriLate
        expr: increase(cgward_nri_calls_total{result=~"late|failed"}[15m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The NRI plugin on {{ $labels.instance }} keeps letting containers start before it has checked them.
          description: systemd or the disk is slow, or the agent is short of CPU.

      # A textfile outlives its agent, so this also finds an agent that has ended.
      - alert: CgwardScanStale
        expr: time() - cgward_last_scan_timestamp_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No recent scan has reached the containers on {{ $labels.instance }}.
          description: See whether the agent and containerd run.

      - alert: CgwardAgentDown
        expr: up{job="cgward"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer.
          description: Pods are unaffected, but nothing watches their limits.
