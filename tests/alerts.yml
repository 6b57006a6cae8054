# Cases for `promtool test rules`. Each lists every alert that fires, so all others must be silent.
rule_files: [../packaging/glowplug-server.rules.yml]
evaluation_interval: 1m

tests:
  - name: a healthy cluster in the middle of a rollout, with short-lived certificates
    interval: 1m
    input_series:
      - &up {series: 'up{job="glowplug-server"}', values: 1x90}
      - {series: glowplug_server_state_ok, values: 1x90}
      - {series: glowplug_server_cluster_file_ok, values: 1x5 0x10 1x75}
      - {series: glowplug_server_assets_ok, values: 0x30 1x60}
      - {series: 'glowplug_server_ca_expiry_timestamp_seconds{ca="ca"}', values: 16000000x90}
      - {series: 'glowplug_server_machine_health{machine="c1",health="ready"}', values: 1x90}
      - {series: 'glowplug_server_machine_health{machine="w1",health="not_ready"}', values: 1x10 stale}
      - {series: 'glowplug_server_machine_health{machine="w2",health="unknown"}', values: 1x90}
      - {series: 'glowplug_server_machine_etcd_state{machine="c1",state="serving"}', values: 1x90}
      - {series: 'glowplug_server_machine_needs_attention{machine="c1"}', values: 0x90}
      - {series: 'glowplug_server_certificate_expiry_timestamp_seconds{machine="c1"}', values: 86400x90}
      - {series: 'glowplug_server_rollout_current_machine{machine="w1"}', values: 1x90}
      - {series: glowplug_server_rollout_stopped, values: 0x90}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[90m])
        eval_time: 90m
        exp_samples: []

  - name: a server that stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="glowplug-server"}', values: 1x9 0x20}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, machine) (ALERTS{alertstate="firing"})', eval_time: 13m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="GlowplugServerDown"}', value: 1}]

  - name: a server that is not scraped
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="GlowplugServerDown"}', value: 1}]

  - name: a server with problems of its own
    interval: 1m
    input_series:
      - *up
      - {series: glowplug_server_state_ok, values: 0x90}
      - {series: glowplug_server_cluster_file_ok, values: 0x90}
      - {series: glowplug_server_assets_ok, values: 0x90}
      - {series: 'glowplug_server_ca_expiry_timestamp_seconds{ca="ca"}', values: 15000000x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="GlowplugStateUnwritable"}', value: 1}
          - {labels: '{alertname="GlowplugClusterFileRefused"}', value: 1}
          - {labels: '{alertname="GlowplugAssetsMissing"}', value: 1}
          - {labels: '{alertname="GlowplugCAExpiring"}', value: 1}

  - name: backups and a rotation in trouble
    interval: 1m
    input_series:
      - *up
      - {series: glowplug_server_backup_ok, values: 0x20}
      - {series: glowplug_server_rotation_blocked, values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="GlowplugBackupsFailing"}', value: 1}
          - {labels: '{alertname="GlowplugRotationBlocked"}', value: 1}

  - name: machines in trouble
    interval: 1m
    input_series:
      - *up
      - {series: 'glowplug_server_machine_etcd_state{machine="c1",state="NOSPACE"}', values: 1x20}
      - {series: 'glowplug_server_machine_health{machine="w1",health="unreachable"}', values: 1x20}
      - {series: 'glowplug_server_machine_health{machine="w2",health="not_ready"}', values: 1x20}
      - {series: 'glowplug_server_rollout_current_machine{machine="w3"}', values: 1x20}
      - {series: glowplug_server_rollout_stopped, values: 1x20}
      - {series: 'glowplug_server_certificate_expiry_timestamp_seconds{machine="w4"}', values: 700000x20}
      - {series: 'glowplug_server_certificate_expiry_timestamp_seconds{machine="w5"}', values: 500000x20}
      - {series: 'glowplug_server_machine_needs_attention{machine="c1"}', values: 1x20}
      - {series: 'glowplug_server_machine_needs_attention{machine="w1"}', values: 1x20}
      - {series: 'glowplug_server_machine_needs_attention{machine="w2"}', values: 1x20}
      - {series: 'glowplug_server_machine_needs_attention{machine="w3"}', values: 1x20}
      - {series: 'glowplug_server_machine_needs_attention{machine="w4"}', values: 1x20}
      - {series: 'glowplug_server_machine_needs_attention{machine="w5"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="GlowplugEtcdUnhealthy",machine="c1"}', value: 1}
          - {labels: '{alertname="GlowplugMachineUnreachable",machine="w1"}', value: 1}
          - {labels: '{alertname="GlowplugMachineNotReady",machine="w2"}', value: 1}
          - {labels: '{alertname="GlowplugRolloutStopped",machine="w3"}', value: 1}
          - {labels: '{alertname="GlowplugMachineNeedsAttention",machine="w4"}', value: 1}
          - {labels: '{alertname="GlowplugMachineNeedsAttention",machine="w5"}', value: 1}
          - {labels: '{alertname="GlowplugCertificateExpiring",machine="w5"}', value: 1}
    alert_rule_test:
      - alertname: GlowplugMachineNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {machine: w2, health: not_ready, severity: warning}
            exp_annotations:
              summary: The Node of w2 is not Ready.
              description: Run `glowplug-server show w2` to see the cause.
