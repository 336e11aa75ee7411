{{/* The settings that follow from the chart's values, as a YAML map with the keys of docs/configuration.md. */}}
{{- define "geminga.ownSettings" -}}
{{- $domain := include "geminga.domain" . }}
{{- $ports := include "geminga.clientPorts" . | fromYaml }}
{{- /* The root of a new volume may hold lost+found, and belongs to root. */}}
data_dir: /var/lib/geminga/data
port: {{ get $ports "native" | default "off" | quote }}
pulsar_port: {{ get $ports "pulsar" | default "off" | quote }}
kafka_port: {{ get $ports "kafka" | default "off" | quote }}
amqp_port: {{ get $ports "amqp" | default "off" | quote }}
http_port: {{ get $ports "http" | default "off" | quote }}

{{- if include "geminga.isCluster" . }}
{{- /* Only the founders are listed, so adding a broker restarts none of the others. */}}
peers:
  {{- range until (int .Values.replicas) }}
  - {{ include "geminga.name" $ }}-{{ . }}.{{ $domain }}:6660
  {{- end }}
peer_secret: /etc/geminga/secrets/peer-secret
replicas: {{ .Values.replicas }}
advertise: $(POD).{{ $domain }}
{{- else if $ports.kafka }}
{{- /* Kafka clients would otherwise be sent to the pod's address, which changes at each restart. */}}
kafka_advertise: $(POD).{{ $domain }}:{{ $ports.kafka }}
{{- end }}

{{- if .Values.auth.enabled }}
auth_users: true
super_users: {{ toJson .Values.auth.superUsers }}
initial_admin_password_file: /etc/geminga/secrets/admin-password
{{- if .Values.auth.tokens }}
auth_secret_key: /etc/geminga/secrets/token-key
{{- end }}
{{- else }}
allow_unauthenticated: true
{{- end }}

{{- if .Values.tls.secret }}
tls_cert: /etc/geminga/tls/tls.crt
tls_key: /etc/geminga/tls/tls.key
tls_port: {{ get $ports "native-tls" }}
pulsar_tls_port: {{ get $ports "pulsar-tls" }}
kafka_tls_port: {{ get $ports "kafka-tls" }}
amqp_tls_port: {{ get $ports "amqp-tls" }}
https_port: {{ get $ports "https" }}
{{- end }}
{{- if .Values.tls.clientCASecret }}
tls_client_ca: /etc/geminga/client-ca/ca.crt
{{- end }}

{{- with include "geminga.listeners" . }}
listeners: {{ quote . }}
{{- end }}
{{- end -}}

{{/* The flags of `geminga serve`, as a YAML list. */}}
{{- define "geminga.flags" -}}
{{- $settings := include "geminga.ownSettings" . | fromYaml }}
{{- $_ := set $settings "bind" "0.0.0.0" }}
{{- range $key, $value := .Values.settings }}
  {{- if and (ne $key "bind") (or (hasKey $settings $key) (has $key (list "peers" "peer_port" "etcd"))) }}
    {{- fail (printf "settings.%s cannot be set, because the chart derives it from its other values" $key) }}
  {{- end }}
  {{- $_ := set $settings $key $value }}
{{- end }}
{{- range $key, $value := $settings }}
  {{- if kindIs "slice" $value }}
    {{- $value = join "," $value }}
  {{- else if not (kindIs "string" $value) }}
    {{- /* Helm would print a large number with an exponent. */}}
    {{- $value = toJson $value }}
  {{- end }}
- {{ printf "--%s=%s" (replace "_" "-" $key) $value | quote }}
{{- end }}
{{- end -}}

{{/* The keys that the broker reads from its Secret, as a JSON list. */}}
{{- define "geminga.secretKeys" -}}
{{- $keys := list }}
{{- if include "geminga.isCluster" . }}{{ $keys = append $keys "peer-secret" }}{{ end }}
{{- if .Values.auth.enabled }}{{ $keys = append $keys "admin-password" }}{{ end }}
{{- if .Values.auth.tokens }}{{ $keys = append $keys "token-key" }}{{ end }}
{{- toJson $keys }}
{{- end -}}
