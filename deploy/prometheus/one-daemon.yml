# For a Prometheus on the daemon's own host. The rules expect one job for each cluster, with a
# name that starts with "dispatcher".
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: dispatcher
    static_configs:
      - targets: ["127.0.0.1:9006"]
