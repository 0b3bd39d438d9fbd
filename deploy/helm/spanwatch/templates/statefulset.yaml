{{- $name := include "spanwatch.name" . }}
{{- $scheme := include "spanwatch.scheme" . }}
{{- $tokens := required "set tokensSecret to a Secret with the keys agent, reader and operator" .Values.tokensSecret }}
{{- if and (not .Values.kafka.bootstrap) (or .Values.autoscaling.enabled (gt (int .Values.replicas) 1)) }}
{{- fail "more than one replica needs kafka.bootstrap: embedded servers would each see only a part of every run" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "spanwatch.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "spanwatch.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "spanwatch.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "spanwatch.serviceAccount" . | quote }}
      # EKS mounts a token of its own for IAM.
      automountServiceAccountToken: false
      # Otherwise the Service's own SPANWATCH_* variables would land among the settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      containers:
        - name: spanwatch
          image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            - { name: SPANWATCH_CONFIG, value: /etc/spanwatch/spanwatch.toml }
            {{- range list "agent" "reader" "operator" }}
            - name: SPANWATCH_SERVER__TOKENS__{{ upper . }}
              valueFrom: { secretKeyRef: { name: {{ quote $tokens }}, key: {{ . }} } }
            {{- end }}
            {{- with .Values.publicUrl }}
            - { name: SPANWATCH_SERVER__PUBLIC_URL, value: {{ quote . }} }
            {{- end }}
            {{- if .Values.tlsSecret }}
            - { name: SPANWATCH_SERVER__TLS_CERT, value: /etc/spanwatch-tls/tls.crt }
            - { name: SPANWATCH_SERVER__TLS_KEY, value: /etc/spanwatch-tls/tls.key }
            - { name: SPANWATCH_SERVER__TLS_CA, value: /etc/spanwatch-tls/ca.crt }
            {{- end }}
            {{- if .Values.kafka.bootstrap }}
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: SPANWATCH_SERVER__ADVERTISE
              value: {{ $scheme }}://$(POD_NAME).{{ $name }}-peers.{{ .Release.Namespace }}.svc:4318
            - { name: SPANWATCH_KAFKA__BOOTSTRAP, value: {{ quote .Values.kafka.bootstrap }} }
            - { name: SPANWATCH_KAFKA__PREFIX, value: {{ quote .Values.kafka.prefix }} }
            - { name: SPANWATCH_KAFKA__GROUP, value: {{ quote .Values.kafka.prefix }} }
            - { name: SPANWATCH_KAFKA__INPUT_TOPIC, value: {{ quote .Values.kafka.inputTopic }} }
            - { name: SPANWATCH_KAFKA__PARTITIONS, value: {{ quote .Values.kafka.partitions }} }
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: http, containerPort: 4318 }
            - { name: grpc, containerPort: 4317 }
          # Up to ten minutes to reach the broker and restore state.
          startupProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ upper $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ upper $scheme }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ upper $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: config, mountPath: /etc/spanwatch, readOnly: true }
            {{- if .Values.tlsSecret }}
            - { name: tls, mountPath: /etc/spanwatch-tls, readOnly: true }
            {{- end }}
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: config, configMap: { name: {{ $name }} } }
        {{- with .Values.tlsSecret }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ .Values.storage.size }} }
