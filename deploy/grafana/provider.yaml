apiVersion: 1
providers:
  - name: spanwatch
    folder: spanwatch
    type: file
    options:
      path: /etc/grafana/dashboards
