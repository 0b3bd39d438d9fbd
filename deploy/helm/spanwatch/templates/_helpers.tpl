{{/* Short enough for a StatefulSet, whose pods carry the name and a hash in a label of 63 characters. */}}
{{- define "spanwatch.name" -}}
{{- ternary .Release.Name (printf "%s-spanwatch" .Release.Name) (contains "spanwatch" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "spanwatch.selector" -}}
app.kubernetes.io/name: spanwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "spanwatch.labels" -}}
{{ include "spanwatch.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "spanwatch.scheme" -}}
{{ if .Values.tlsSecret }}https{{ else }}http{{ end }}
{{- end }}

{{/* KEDA connects from its own namespace, where the bare name of a Service in ours means nothing. */}}
{{- define "spanwatch.bootstrapFromAnywhere" -}}
{{- $addresses := list }}
{{- range splitList "," (nospace .Values.kafka.bootstrap) }}
{{- $addresses = append $addresses (regexReplaceAll "^([A-Za-z0-9-]+)(:[0-9]+)?$" . (printf "${1}.%s.svc${2}" $.Release.Namespace)) }}
{{- end }}
{{- join "," $addresses }}
{{- end }}

{{- define "spanwatch.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (ternary (include "spanwatch.name" .) "default" .Values.serviceAccount.create) }}
{{- end }}
