image:
  # Required: where you pushed the image that deploy/Dockerfile builds.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: the name of a Secret with the keys agent, reader and operator, each a different token.
tokensSecret: ""

kafka:
  # HOST:PORT, or several with commas. Without it there is one embedded server.
  bootstrap: ""
  prefix: spanwatch
  inputTopic: otlp_spans
  partitions: 8

# More than 1 needs Kafka. Ignored when autoscaling is on.
replicas: 1

# The text of spanwatch.toml. Running pods reload it. Put secrets in `env` instead.
config: ""
# The console's address as people reach it, for links in alerts.
publicUrl: ""
# More variables, such as SPANWATCH_ALERTS__SLACK or SPANWATCH_KAFKA__PASSWORD from a secretKeyRef.
env: []
# For Kafka's certificates, or your own detectors.
volumes: []
volumeMounts: []

# Who the pods are to your cloud, as for Amazon MSK with IAM. They need no right in Kubernetes itself.
serviceAccount:
  create: true
  # By default the release's name. With `create: false`, an account that exists.
  name: ""
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

# The name of a Secret with tls.crt, tls.key and ca.crt, to serve HTTPS and gRPC with TLS. Workers reach each other as
# *.NAME-peers.NAMESPACE.svc, so the certificate needs that name beside the Service's.
tlsSecret: ""

storage:
  size: 10Gi
  className: ""

# A worker uses one core. It has no CPU limit, since throttling delays kills.
resources:
  requests: { cpu: "1", memory: 1Gi }
  limits: { memory: 3Gi }

# Scaling on Kafka's consumer lag. Needs KEDA.
autoscaling:
  enabled: false
  minReplicas: 2
  # Capped at kafka.partitions: a further worker would have no partition.
  maxReplicas: 8
  # The records that may wait for each worker. A record holds many spans. A worker that keeps up shows
  # a lag of up to about 100, which it has read and not yet committed, so do not set this below 200.
  lagThreshold: 200
  # The name of a KEDA TriggerAuthentication, for a cluster with TLS or SASL.
  authentication: ""

# Has the Prometheus Operator scrape every worker with the reader's token.
serviceMonitor:
  enabled: false
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
