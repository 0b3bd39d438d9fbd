{{- if .Values.autoscaling.enabled }}
{{- $kafka := .Values.kafka }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "spanwatch.name" . }}
  labels: {{- include "spanwatch.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ include "spanwatch.name" . }}
  # Never none: agents need a server to send to and to listen to.
  minReplicaCount: {{ max 1 (min .Values.autoscaling.minReplicas $kafka.partitions) }}
  maxReplicaCount: {{ min .Values.autoscaling.maxReplicas $kafka.partitions }}
  advanced:
    horizontalPodAutoscalerConfig:
      # Each change is a rebalance, which makes lag of its own. So wait for lag that lasts, and shrink slowly.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{ type: Pods, value: 2, periodSeconds: 120 }]
        scaleDown:
          stabilizationWindowSeconds: 1800
          policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
  triggers:
    {{- range $group, $topic := dict "intake" $kafka.inputTopic "stages" (printf "%s.steps" $kafka.prefix) }}
    - type: kafka
      metadata:
        bootstrapServers: {{ include "spanwatch.bootstrapFromAnywhere" $ | quote }}
        consumerGroup: {{ printf "%s.%s" $kafka.prefix $group | quote }}
        topic: {{ quote $topic }}
        lagThreshold: {{ int $.Values.autoscaling.lagThreshold | quote }}
      {{- with $.Values.autoscaling.authentication }}
      authenticationRef: { name: {{ quote . }} }
      {{- end }}
    {{- end }}
{{- end }}
