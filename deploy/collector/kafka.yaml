# Agents -> Collector -> Kafka -> `spanwatch serve --kafka`. Set COLLECTOR_TARGET to a broker, as HOST:PORT.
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
  kafka/spanwatch:
    brokers: ["${env:COLLECTOR_TARGET}"]
    traces:
      topic: otlp_spans
      encoding: otlp_proto
    producer:
      required_acks: -1 # all replicas; the default loses spans when a leader fails
      compression: zstd
      linger: 0s # the queue below has batched already
    sending_queue:
      sizer: bytes
      queue_size: 268435456
      batch:
        flush_timeout: 10ms # every kill waits for this; the default is 200 ms
        min_size: 262144
        max_size: 900000 # a record may have 1,000,000 bytes before compression
    retry_on_failure:
      initial_interval: 200ms # the default is 5 s
      max_interval: 5s

service:
  pipelines:
    traces/spanwatch:
      receivers: [otlp]
      exporters: [kafka/spanwatch]
