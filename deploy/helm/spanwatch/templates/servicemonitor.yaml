{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "spanwatch.name" . }}
  labels: {{- include "spanwatch.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # Makes the job "spanwatch", which the rules and dashboards select on.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "spanwatch.selector" . | nindent 6 }}
      app.kubernetes.io/component: peers
  endpoints:
    - port: http
      scheme: {{ include "spanwatch.scheme" . }}
      authorization:
        credentials: { name: {{ quote .Values.tokensSecret }}, key: reader }
      {{- with .Values.tlsSecret }}
      tlsConfig:
        serverName: {{ include "spanwatch.name" $ }}.{{ $.Release.Namespace }}.svc
        ca: { secret: { name: {{ quote . }}, key: ca.crt } }
      {{- end }}
{{- end }}
