global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Every master, since any of them may lead.
  - job_name: offerd-master
    scheme: https  # On a cluster without TLS, leave out `scheme` and `tls_config` in both jobs.
    tls_config: {ca_file: ca.pem}
    # A viewer, from `offerd user add`.
    basic_auth: &login
      username: monitor
      password_file: offerd-secret
    static_configs:
      - targets: ["master1:5050", "master2:5050", "master3:5050"]

  - job_name: offerd-agent
    scheme: https
    tls_config: {ca_file: ca.pem}
    basic_auth: *login
    static_configs:
      - targets: ["192.0.2.101:5051", "192.0.2.102:5051"]  # By address, as in the URL of `offerd agents NAME`.
    # Agents do not know the viewer's secret, so a master passes their metrics on.
    metrics_path: /offerd/agent-metrics
    relabel_configs:
      - {source_labels: [__address__], target_label: __param_agent}
      - {source_labels: [__address__], target_label: instance}
      - {target_label: __address__, replacement: "master1:5050"}  # With several masters, a name that leads to the leader.
