{{- include "geminga.check" . }}
{{- $name := include "geminga.name" . }}
{{- $domain := include "geminga.domain" . }}
{{- $adminPort := include "geminga.adminPort" . }}
{{- $secretKeys := include "geminga.secretKeys" . | fromJsonArray }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "geminga.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}-brokers
  replicas: {{ .Values.brokers }}
  # The founders must start together. An update still restarts one broker at a time.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "geminga.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "geminga.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # The variables for a Service called geminga would start with GEMINGA_, as the broker's settings do.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # On SIGTERM, a broker hands its shards over before it exits.
      terminationGracePeriodSeconds: 60
      {{- range $key, $value := pick .Values "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {{ toJson .Values.seccompProfile }}
      {{- if include "geminga.isCluster" . }}
      affinity:
        podAntiAffinity:
          {{- if not .Values.allowSharedNodes }}
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "geminga.selector" . | nindent 18 }}
          {{- end }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {{- include "geminga.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: geminga
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [geminga, serve]
          args: {{- include "geminga.flags" . | trim | nindent 12 }}
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            {{- if .Values.tls.secret }}
            # These are for the commands that `kubectl exec` runs.
            - name: GEMINGA_URL
              value: geminga+tls://$(POD).{{ $domain }}:6641
            - name: GEMINGA_ADMIN_URL
              value: https://$(POD).{{ $domain }}:8443
            {{- if .Values.tls.hasCA }}
            - name: GEMINGA_TLS_CA
              value: /etc/geminga/tls/ca.crt
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            {{- range $port, $number := include "geminga.clientPorts" . | fromYaml }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
            {{- range $protocol, $number := omit (include "geminga.externalPorts" . | fromYaml) "amqp" }}
            - {name: {{ $protocol }}-external, containerPort: {{ $number }}}
            {{- end }}
            {{- if include "geminga.isCluster" . }}
            - {name: peer, containerPort: 6660}
            {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          startupProbe:
            httpGet: {path: /admin/v2/brokers/health, port: {{ $adminPort }}, scheme: {{ upper $adminPort }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupTimeoutSeconds 2 }}
          # A broker is ready once its replicas have caught up.
          readinessProbe:
            httpGet: {path: /admin/v2/brokers/ready, port: {{ $adminPort }}, scheme: {{ upper $adminPort }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /admin/v2/brokers/health, port: {{ $adminPort }}, scheme: {{ upper $adminPort }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/geminga}
            {{- if $secretKeys }}
            - {name: secrets, mountPath: /etc/geminga/secrets, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/geminga/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tls.clientCASecret }}
            - {name: client-ca, mountPath: /etc/geminga/client-ca, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      {{- if or $secretKeys .Values.tls.secret .Values.extraVolumes }}
      # The mode 288 is 0440 in octal. The keys are listed, so that a pod's events name a missing one.
      volumes:
        {{- with $secretKeys }}
        - name: secrets
          secret:
            secretName: {{ $.Values.secret | default $name | quote }}
            defaultMode: 288
            items:
              {{- range . }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 288
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              {{- if $.Values.tls.hasCA }}
              - {key: ca.crt, path: ca.crt}
              {{- end }}
        {{- end }}
        {{- with .Values.tls.clientCASecret }}
        - name: client-ca
          secret:
            secretName: {{ quote . }}
            defaultMode: 288
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
  # Kubernetes refuses any change here, so the claims have no labels that name a version.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
