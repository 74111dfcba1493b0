# A warning means that a workload is being hurt or is unguarded. An info pages nobody.
# The commands take `instance` for the node's name, as the chart's PodMonitor sets it.
groups:
  - name: cgward
    rules:
      - alert: CgwardLimitNotEnforced
        expr: cgward_unenforced_limits > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Containers or pods on {{ $labels.instance }} run without a limit that they asked for.
          description: Run `kubectl cgward drift --node {{ $labels.instance }}`. It names each one and the remedy.

      - alert: CgwardRefusing
        expr: increase(cgward_rule_actions_total{action="refused"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The rule {{ $labels.rule }} refuses containers or updates on {{ $labels.instance }}.
          description: Run `kubectl cgward events --node {{ $labels.instance }} --action refused`.

      # The limits of a container and of its pod are those that its owner asked for.
      - alert: CgwardOomKilledByAncestor
        expr: increase(cgward_oom_kills_total{level=~"qos|node"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, memory ran out at the {{ $labels.level }} level, and a container below its own limit was killed.
          description: Run `kubectl cgward why --node {{ $labels.instance }}`.

      - alert: CgwardPidsNearlyExhausted
        expr: cgward_pids_used_ratio > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, a limit on processes at the {{ $labels.level }} level is nearly reached.
          description: Run `kubectl cgward why --node {{ $labels.instance }}`.

      - alert: CgwardNriDisconnected
        expr: cgward_nri_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The NRI plugin on {{ $labels.instance }} is not connected, so containers start unchecked.
          description: Run `kubectl cgward doctor --node {{ $labels.instance }}`. It says why, and what to change.

      # A textfile outlives its agent, so the first part finds an agent that has ended there.
      - alert: CgwardScanStale
        expr: time() - cgward_last_scan_timestamp_seconds > 600 or up{job="cgward"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nothing watches the limits on {{ $labels.instance }}, since its agent is down or cannot reach the containers.
          description: Run `kubectl cgward doctor --node {{ $labels.instance }}`. If that cannot reach the agent, see its pod.

      # It leaves out `drift`'s findings, and the plugin's, which have alerts of their own or a panel.
      - alert: CgwardCheckFailing
        expr: cgward_findings{id!~"nri-plugin|limit-lost|outside-pod|reload-changes|unit-stale|unit-cannot-hold|drop-in-override|controller-disabled|device-revoked", status=~"fail|unknown"} > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: The check {{ $labels.id }} on {{ $labels.instance }} has the status {{ $labels.status }}.
          description: Run `kubectl cgward doctor --node {{ $labels.instance }}`. The agent's log has the checks that it does not list.

      - alert: CgwardWouldRefuse
        expr: increase(cgward_rule_actions_total{action="would-refuse"}[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: Out of audit mode, the rule {{ $labels.rule }} would refuse containers or updates on {{ $labels.instance }}.
          description: Run `kubectl cgward events --node {{ $labels.instance }} --action would-refuse` before you enforce.
