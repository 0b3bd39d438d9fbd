# Agents -> Collector -> spanwatch, by OTLP/gRPC. Set COLLECTOR_TARGET to http://HOST:PORT (https for TLS), and
# COLLECTOR_TOKEN to its agent token.
#
# Keep sampling out of this pipeline: a tail sampler holds spans until the run is over, and any sampler hides steps.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP:-127.0.0.1:4318}

exporters:
  otlp_grpc/spanwatch:
    endpoint: ${env:COLLECTOR_TARGET}
    tls:
      insecure: true # for http:// only; https:// still means TLS
    headers:
      authorization: Bearer ${env:COLLECTOR_TOKEN:-none}
    sending_queue:
      sizer: bytes
      queue_size: 268435456
      batch:
        flush_timeout: 10ms # every kill waits for this; the default is 200 ms
        min_size: 262144
        max_size: 16777216
    retry_on_failure:
      initial_interval: 200ms # the default is 5 s
      max_interval: 5s

service:
  pipelines:
    traces/spanwatch:
      receivers: [otlp]
      exporters: [otlp_grpc/spanwatch]
