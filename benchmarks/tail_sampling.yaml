# The third baseline: a Collector that holds each trace, and keeps those that failed, were slow or used many tokens.
# Its telemetry endpoint and its receiver's come from the benchmark.
receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_HTTP}

processors:
  tail_sampling:
    decision_wait: 2s
    num_traces: 200000
    policies:
      - { name: failed, type: status_code, status_code: { status_codes: [ERROR] } }
      - { name: slow, type: latency, latency: { threshold_ms: 600000 } }
      - name: large
        type: numeric_attribute
        numeric_attribute: { key: gen_ai.usage.input_tokens, min_value: 100000, max_value: 100000000 }
      - name: empty
        type: string_attribute
        string_attribute: { key: gen_ai.tool.call.result, values: ["[]", "{}"] }

exporters:
  nop:

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [tail_sampling]
      exporters: [nop]
  telemetry:
    metrics:
      readers:
        - pull: { exporter: { prometheus: { host: 127.0.0.1, port: "${env:COLLECTOR_METRICS_PORT}" } } }
