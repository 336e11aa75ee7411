{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "geminga.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "geminga.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  # The rules in deploy/alerts.yml expect a job called geminga.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "geminga.selector" . | nindent 6 }}
      app.kubernetes.io/component: brokers
  endpoints:
    - port: {{ include "geminga.adminPort" . }}
      scheme: {{ include "geminga.adminPort" . }}
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      # The broker's label `namespace` would otherwise be replaced by the Kubernetes namespace.
      honorLabels: true
      {{- if .Values.auth.enabled }}
      basicAuth:
        username: {name: {{ quote .Values.serviceMonitor.secret }}, key: username}
        password: {name: {{ quote .Values.serviceMonitor.secret }}, key: password}
      {{- end }}
      {{- if .Values.tls.secret }}
      tlsConfig:
        # Prometheus connects to each pod by its address, which no certificate has.
        serverName: {{ include "geminga.host" . }}
        {{- if .Values.tls.hasCA }}
        ca:
          secret: {name: {{ quote .Values.tls.secret }}, key: ca.crt}
        {{- end }}
      {{- end }}
{{- end }}
