# spanwatch on Kafka, with a Collector, Prometheus and Grafana. Run ./make-secrets once, then `docker compose up`.
# Every port is published on loopback only. Kafka's is not published: it has no authentication here.
name: spanwatch

services:
  spanwatch:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [serve, --kafka, "kafka:9092"]
    environment:
      SPANWATCH_CONFIG: /etc/spanwatch/spanwatch.toml
      SPANWATCH_SERVER__ADVERTISE: http://spanwatch:4318
      SPANWATCH_SERVER__PUBLIC_URL: http://127.0.0.1:4318
      SPANWATCH_SERVER__TOKENS__AGENT: ${AGENT_TOKEN:?run ./make-secrets first}
      SPANWATCH_SERVER__TOKENS__READER: ${READER_TOKEN:?run ./make-secrets first}
      SPANWATCH_SERVER__TOKENS__OPERATOR: ${OPERATOR_TOKEN:?run ./make-secrets first}
      SPANWATCH_ALERTS__SLACK: ${SLACK_URL:-}
      SPANWATCH_ALERTS__WEBHOOK: ${WEBHOOK_URL:-}
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes:
      - ./settings:/etc/spanwatch:ro # a folder, so that an edited file is seen
      - spanwatch:/data
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on:
      kafka: { condition: service_healthy }
    stop_grace_period: 30s
    restart: unless-stopped

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9092"]
      interval: 5s
      retries: 24
    restart: unless-stopped

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/collector.yaml]
    environment:
      COLLECTOR_GRPC: 0.0.0.0:4317
      COLLECTOR_HTTP: 0.0.0.0:4318
      COLLECTOR_TARGET: kafka:9092
    ports: ["127.0.0.1:14317:4317", "127.0.0.1:14318:4318"]
    volumes: ["../collector/kafka.yaml:/etc/collector.yaml:ro"]
    depends_on:
      spanwatch: { condition: service_healthy } # which has then made the topic
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets: [reader_token]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./make-secrets first}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/spanwatch.yaml:ro
      - ../grafana/provider.yaml:/etc/grafana/provisioning/dashboards/spanwatch.yaml:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

secrets:
  reader_token:
    environment: READER_TOKEN

volumes:
  grafana:
  kafka:
  prometheus:
  spanwatch:
