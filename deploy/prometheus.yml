global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Every master, since any of them may lead.
  - job_name: offerd-master
    # A principal of /etc/offerd/credentials. With TLS, add `scheme: https` and `tls_config: {ca_file: ...}`.
    basic_auth: &login
      username: monitor
      password_file: offerd-secret
    static_configs:
      - targets: ["master1:5050", "master2:5050", "master3:5050"]

  - job_name: offerd-agent
    basic_auth: *login
    static_configs:
      - targets: ["agent1:5051", "agent2:5051"]
