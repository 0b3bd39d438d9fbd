global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: spanwatch # the rules and dashboards select on this name
    authorization:
      credentials_file: /run/secrets/reader_token
    static_configs:
      - targets: ["spanwatch:4318"] # list every worker: each has only its own share
