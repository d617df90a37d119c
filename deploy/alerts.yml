groups:
  - name: offerd
    rules:
      - alert: OfferdNoLeader
        expr: (sum(offerd_master_elected) or vector(0)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No master leads. Tasks run on, but none can start. Check the masters and ZooKeeper.

      - alert: OfferdDaemonDown
        expr: up{job=~"offerd-(master|agent)"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, refuses the monitor's credentials, or is an agent that the
            master does not know."

      - alert: OfferdAgentNotRegistered
        expr: offerd_agent_registered == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs, but has not joined a master. Its log says why."

      - alert: OfferdAgentsLost
        expr: sum(increase(offerd_master_agent_removals_total{reason="unhealthy"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Agents have become unreachable. The master's log has an "agent lost" line for each.

      - alert: OfferdMasterBusy
        expr: rate(process_cpu_seconds_total{job="offerd-master"}[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses most of the one core that a master can use."

      - alert: OfferdOffersHoarded
        expr: histogram_quantile(0.9, sum by (le) (rate(offerd_master_offer_held_seconds_bucket[15m]))) > 30
          and on () sum(offerd_master_requested_tasks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Frameworks sit on offers while requests wait. Try "offerd why", and consider --offer_timeout.

      - alert: OfferdSlowLaunches
        expr: histogram_quantile(0.9, sum by (le) (rate(offerd_master_launch_latency_seconds_bucket[15m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of tasks take over a minute to start. Look at fetches and image pulls.

      - alert: OfferdRoleAtLimit
        expr: offerd_master_role_consumed >= 0.95 * (offerd_master_role_limit > 0)
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Role {{ $labels.role }} is at its limit of {{ $labels.resource }}."

      - alert: OfferdCertificateExpiring
        expr: offerd_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires within 30 days. Renew it
            with "offerd init-security --renew".
