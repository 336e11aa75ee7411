{{/* Refuses values that would not work or would be unsafe together. values.schema.json checks each value alone. */}}
{{- define "geminga.check" -}}
{{- $brokers := int .Values.brokers }}
{{- with .Values }}
  {{- if not .image.repository }}
    {{- fail "image.repository is not set; build the Dockerfile, push the image, and name it here" }}
  {{- end }}
  {{- if and (gt $brokers 1) (lt $brokers (int .replicas)) }}
    {{- fail (printf "%d brokers cannot hold %d replicas; set brokers to 1, or to at least replicas" $brokers (int .replicas)) }}
  {{- end }}
  {{- if and (not .auth.enabled) (or .auth.tokens .tls.clientCASecret) }}
    {{- fail "auth.tokens and tls.clientCASecret are ways to log in, and need auth.enabled" }}
  {{- end }}
  {{- if and .tls.clientCASecret (not .tls.secret) }}
    {{- fail "tls.clientCASecret needs TLS; set tls.secret" }}
  {{- end }}
  {{- if and .serviceMonitor.enabled .auth.enabled (not .serviceMonitor.secret) }}
    {{- fail "Prometheus must log in; set serviceMonitor.secret to a Secret with a super-user's username and password" }}
  {{- end }}
  {{- if .external.enabled }}
    {{- if not .external.host }}
      {{- fail "external.host is not set; give the name at which outside clients reach the brokers" }}
    {{- end }}
    {{- if not .auth.enabled }}
      {{- fail "outside access needs auth.enabled, or anybody could do anything" }}
    {{- end }}
    {{- if not (or .tls.secret .external.allowPlaintext) }}
      {{- fail "outside access without TLS sends passwords in the clear; set tls.secret, or external.allowPlaintext" }}
    {{- end }}
    {{- if and (eq .external.type "NodePort") (gt $brokers 10) }}
      {{- fail "external.type NodePort has ports for only 10 brokers; use LoadBalancer" }}
    {{- end }}
    {{- if and (eq .external.type "NodePort") .external.sourceRanges }}
      {{- fail "external.sourceRanges would have no effect on node ports; use LoadBalancer, or a firewall" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}
