# Prometheus alerts for glowplug-server. They expect a scrape job named glowplug-server.
groups:
  - name: glowplug-server
    rules:
      - alert: GlowplugServerDown
        expr: up{job="glowplug-server"} == 0 or absent(up{job="glowplug-server"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: glowplug-server does not answer.
          description: The cluster keeps running, but no machine can install, enrol or renew its certificates.

      - alert: GlowplugStateUnwritable
        expr: glowplug_server_state_ok == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: glowplug-server cannot write its state, or the database is corrupt.
          description: It admits and signs nothing. Check whether the disk of its state folder is full.

      - alert: GlowplugClusterFileRefused
        expr: glowplug_server_cluster_file_ok == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The last edit of the cluster file was refused.
          description: Run `glowplug-server machines` to see the mistake.

      - alert: GlowplugAssetsMissing
        expr: glowplug_server_assets_ok == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The asset cache is incomplete.
          description: Installs and rollouts wait for it. Run `glowplug-server machines` to see which download fails.

      - alert: GlowplugCAExpiring
        expr: glowplug_server_ca_expiry_timestamp_seconds - time() < 180 * 86400
        labels: {severity: warning}
        annotations:
          summary: The CA {{ $labels.ca }} expires within 180 days.
          description: Extend it with `glowplug-server reissue`, or at your own cfssl if that holds it.

  - name: glowplug-machines
    rules:
      # The server itself waits three minutes before it calls a machine unreachable.
      - alert: GlowplugMachineUnreachable
        expr: glowplug_server_machine_health{health="unreachable"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.machine }} has stopped contacting glowplug-server."
          description: Check that it is up, and that it runs glowplug-follow.service.

      - alert: GlowplugMachineNotReady
        expr: glowplug_server_machine_health{health="not_ready"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Node of {{ $labels.machine }} is not Ready.
          description: Run `glowplug-server show {{ $labels.machine }}` to see the cause.

      - alert: GlowplugEtcdUnhealthy
        expr: glowplug_server_machine_etcd_state{state!="serving"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: etcd on {{ $labels.machine }} is in the state {{ $labels.state }}.
          description: Run `glowplug etcd members` on a controller.

      # A certificate with a short lifetime is always near its end, so the renewal must be late too.
      - alert: GlowplugCertificateExpiring
        expr: |
          glowplug_server_certificate_expiry_timestamp_seconds - time() < 7 * 86400
            and glowplug_server_machine_needs_attention == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A certificate of {{ $labels.machine }} expires within a week, or has expired.
          description: Run `glowplug-server show {{ $labels.machine }}` to see why it is not renewed.

      - alert: GlowplugRolloutStopped
        expr: glowplug_server_rollout_current_machine and ignoring (machine) glowplug_server_rollout_stopped == 1
        labels: {severity: warning}
        annotations:
          summary: The rollout stopped at {{ $labels.machine }}.
          description: Fix the cause and run `glowplug-server rollout` again, or add --cancel to dismiss this.

      - alert: GlowplugBackupsFailing
        expr: glowplug_server_backup_ok == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The scheduled backups are failing or late.
          description: Run `glowplug-server machines` to see the cause.

      - alert: GlowplugRotationBlocked
        expr: glowplug_server_rotation_blocked == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A rotation has stopped or is waiting, so the old keys still work.
          description: Run `glowplug-server machines` to see the cause.

      # This covers a failed install, a pending key, a machine that never enrolled, a late renewal
      # and a failed check of the doctor. It leaves out health, etcd and rollouts, which are above.
      - alert: GlowplugMachineNeedsAttention
        expr: |
          glowplug_server_machine_needs_attention == 1
            unless ignoring (health) glowplug_server_machine_health{health=~"unreachable|not_ready"}
            unless ignoring (state) glowplug_server_machine_etcd_state{state!="serving"}
            unless glowplug_server_rollout_current_machine
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.machine }} needs attention."
          description: Run `glowplug-server show {{ $labels.machine }}` to see why.
