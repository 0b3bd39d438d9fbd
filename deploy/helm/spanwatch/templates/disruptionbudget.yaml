{{- if .Values.kafka.bootstrap }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "spanwatch.name" . }}
  labels: {{- include "spanwatch.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "spanwatch.selector" . | nindent 6 }}
{{- end }}
