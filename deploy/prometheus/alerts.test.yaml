# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a stock node after a reload, with old refusals and kills at their own limits, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="cgward"}', values: 1+0x60}
      - {series: 'cgward_findings{id="driver-agreement", status="pass"}', values: 1+0x60}
      - {series: 'cgward_findings{id="limit-lost", status="fail"}', values: 40+0x60}
      - {series: 'cgward_findings{id="reload-changes", status="fail"}', values: 1+0x60}
      - {series: cgward_unenforced_limits, values: 0+0x20 1+0x3 0+0x35}
      - {series: 'cgward_findings{id="reload-changes", status="warn"}', values: 1+0x60}
      - {series: 'cgward_rule_actions_total{rule="driver", action="repaired"}', values: 0+1x60}
      - {series: 'cgward_rule_actions_total{rule="driver", action="refused"}', values: 7+0x60}
      - {series: 'cgward_oom_kills_total{level="container"}', values: 0+1x60}
      - {series: 'cgward_oom_kills_total{level="unknown"}', values: 0+1x60}
      - {series: 'cgward_oom_kills_total{level="pod"}', values: 0+1x60}
      - {series: 'cgward_oom_kills_total{level="node"}', values: 3+0x60}
      - {series: 'cgward_pids_used_ratio{level="node"}', values: 0.5+0x60}
      - {series: cgward_nri_connected, values: 1+0x20 0+0x3 1+0x35}
      - {series: cgward_last_scan_timestamp_seconds, values: 0+60x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: each fault raises its own alert and no other
    interval: 1m
    input_series:
      - {series: 'up{job="cgward"}', values: 0+0x60}
      - {series: cgward_unenforced_limits, values: 2+0x60}
      - {series: 'cgward_findings{id="limit-lost", status="fail"}', values: 2+0x60}
      - {series: 'cgward_findings{id="device-revoked", status="fail"}', values: 1+0x60}
      - {series: 'cgward_findings{id="driver-agreement", status="fail"}', values: 1+0x60}
      - {series: 'cgward_findings{id="drift-unknown", status="unknown"}', values: 1+0x60}
      - {series: 'cgward_rule_actions_total{rule="verify", action="refused"}', values: 0+0x54 1+0x5}
      - {series: 'cgward_rule_actions_total{rule="driver", action="would-refuse"}', values: 0+0x9 1+0x50}
      - {series: 'cgward_oom_kills_total{level="node"}', values: 0+0x54 1+0x5}
      - {series: 'cgward_pids_used_ratio{level="pod"}', values: 0.96+0x60}
      - {series: 'cgward_findings{id="nri-plugin", status="fail"}', values: 1+0x60}
      - {series: cgward_nri_connected, values: 0+0x60}
      - {series: cgward_last_scan_timestamp_seconds, values: 60+0x60}
    promql_expr_test:
      - expr: count by (alertname, id, rule, level) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="CgwardLimitNotEnforced"}', value: 1}
          - {labels: '{alertname="CgwardCheckFailing", id="driver-agreement"}', value: 1}
          - {labels: '{alertname="CgwardCheckFailing", id="drift-unknown"}', value: 1}
          - {labels: '{alertname="CgwardRefusing", rule="verify"}', value: 1}
          - {labels: '{alertname="CgwardWouldRefuse", rule="driver"}', value: 1}
          - {labels: '{alertname="CgwardOomKilledByAncestor", level="node"}', value: 1}
          - {labels: '{alertname="CgwardPidsNearlyExhausted", level="pod"}', value: 1}
          - {labels: '{alertname="CgwardNriDisconnected"}', value: 1}
          - {labels: '{alertname="CgwardScanStale"}', value: 2}
