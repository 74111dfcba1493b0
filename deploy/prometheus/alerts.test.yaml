# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a healthy node, with old refusals and accepted faults, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="cgward"}', values: 1+0x60}
      - {series: 'cgward_findings{id="driver-agreement", status="pass"}', values: 1+0x60}
      - {series: 'cgward_findings{id="limit-lost", status="skip"}', values: 1+0x60}
      - {series: 'cgward_findings{id="repair-abandoned", status="skip"}', values: 1+0x60}
      - {series: 'cgward_findings{id="reload-changes", status="warn"}', values: 1+0x60}
      - {series: 'cgward_rule_actions_total{rule="driver", action="repaired"}', values: 0+1x60}
      - {series: 'cgward_rule_actions_total{rule="driver", action="refused"}', values: 7+0x60}
      - {series: 'cgward_oom_kills_total{level="container"}', values: 0+1x60}
      - {series: 'cgward_oom_kills_total{level="unknown"}', values: 0+1x60}
      - {series: 'cgward_oom_kills_total{level="pod"}', values: 3+0x60}
      - {series: 'cgward_throttled_ratio{level="container"}', values: 1+0x60}
      - {series: 'cgward_throttled_ratio{level="pod"}', values: 0.1+0x20 1+0x9 0.1+0x30}
      - {series: 'cgward_pids_used_ratio{level="node"}', values: 0.5+0x60}
      - {series: 'cgward_drifted_cgroups{level="container"}', values: 9+0x60}
      - {series: 'cgward_drifted_cgroups{level="pod"}', values: 0+0x60}
      - {series: cgward_nri_connected, values: 1+0x20 0+0x3 1+0x35}
      - {series: 'cgward_nri_calls_total{result="late"}', values: 0+0x19 1+0x40}
      - {series: cgward_last_scan_timestamp_seconds, values: 0+60x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: each fault raises its own alert and no other
    interval: 1m
    input_series:
      - {series: 'up{job="cgward"}', values: 0+0x60}
      - {series: 'cgward_findings{id="limit-lost", status="fail"}', values: 2+0x60}
      - {series: 'cgward_findings{id="device-revoked", status="fail"}', values: 1+0x60}
      - {series: 'cgward_findings{id="driver-agreement", status="fail"}', values: 1+0x60}
      - {series: 'cgward_findings{id="drift-unknown", status="unknown"}', values: 1+0x60}
      - {series: 'cgward_findings{id="repair-abandoned", status="warn"}', values: 1+0x60}
      - {series: 'cgward_rule_actions_total{rule="verify", action="refused"}', values: 0+0x54 1+0x5}
      - {series: 'cgward_rule_actions_total{rule="driver", action="would-refuse"}', values: 0+0x9 1+0x50}
      - {series: 'cgward_oom_kills_total{level="node"}', values: 0+0x54 1+0x5}
      - {series: 'cgward_throttled_ratio{level="qos"}', values: 0.8+0x60}
      - {series: 'cgward_pids_used_ratio{level="pod"}', values: 0.96+0x60}
      - {series: 'cgward_drifted_cgroups{level="reserved"}', values: 1+0x60}
      - {series: 'cgward_findings{id="nri-plugin", status="fail"}', values: 1+0x60}
      - {series: cgward_nri_connected, values: 0+0x60}
      - {series: 'cgward_nri_calls_total{result="late"}', values: 0+1x60}
      - {series: cgward_last_scan_timestamp_seconds, values: 60+0x60}
    promql_expr_test:
      - expr: count by (alertname, id, rule, level) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="CgwardLimitNotEnforced", id="limit-lost"}', value: 1}
          - {labels: '{alertname="CgwardLimitAtRisk", id="device-revoked"}', value: 1}
          - {labels: '{alertname="CgwardCheckFailing", id="driver-agreement"}', value: 1}
          - {labels: '{alertname="CgwardCheckUnknown", id="drift-unknown"}', value: 1}
          - {labels: '{alertname="CgwardRefusing", rule="verify"}', value: 1}
          - {labels: '{alertname="CgwardWouldRefuse", rule="driver"}', value: 1}
          - {labels: '{alertname="CgwardRepairAbandoned", id="repair-abandoned"}', value: 1}
          - {labels: '{alertname="CgwardOomKilledByAncestor", level="node"}', value: 1}
          - {labels: '{alertname="CgwardThrottledByAncestor", level="qos"}', value: 1}
          - {labels: '{alertname="CgwardPidsNearlyExhausted", level="pod"}', value: 1}
          - {labels: '{alertname="CgwardAncestorDrifted", level="reserved"}', value: 1}
          - {labels: '{alertname="CgwardNriDisconnected"}', value: 1}
          - {labels: '{alertname="CgwardNriLate"}', value: 1}
          - {labels: '{alertname="CgwardScanStale"}', value: 1}
          - {labels: '{alertname="CgwardAgentDown"}', value: 1}
