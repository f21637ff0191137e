# Scrapes one server on this machine; with replicas, list each, and not the load balancer.
# The file `metrics_key`, beside this one, holds FAIRLANE_METRICS_KEY's value.
global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: fairlane
    authorization: {credentials_file: metrics_key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
