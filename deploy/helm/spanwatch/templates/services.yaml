apiVersion: v1
kind: Service
metadata:
  name: {{ include "spanwatch.name" . }}
  labels: {{- include "spanwatch.labels" . | nindent 4 }}
spec:
  selector: {{- include "spanwatch.selector" . | nindent 4 }}
  ports:
    - { name: http, port: 4318, targetPort: http }
    - { name: grpc, port: 4317, targetPort: grpc }
---
# A name for each worker, ready or not: for its peers, and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "spanwatch.name" . }}-peers
  labels: {{- include "spanwatch.labels" . | nindent 4 }}
    app.kubernetes.io/component: peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "spanwatch.selector" . | nindent 4 }}
  ports:
    - { name: http, port: 4318, targetPort: http }
