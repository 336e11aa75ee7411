{{/* The ports for clients inside the Kubernetes cluster, as a YAML map from their names. */}}
{{- define "geminga.clientPorts" -}}
{{- if or (not .Values.tls.secret) .Values.tls.keepPlaintext }}
native: 6640
pulsar: 6650
kafka: 9092
amqp: 5672
http: 8080
{{- end }}
{{- if .Values.tls.secret }}
native-tls: 6641
pulsar-tls: 6651
kafka-tls: 9093
amqp-tls: 5671
https: 8443
{{- end }}
{{- end -}}

{{/* The name of the port that probes and Prometheus use, which is also its scheme. */}}
{{- define "geminga.adminPort" -}}
{{ if .Values.tls.secret }}https{{ else }}http{{ end }}
{{- end -}}

{{/*
The ports for outside clients, as a YAML map from their protocols. Kafka and Pulsar send a client on to other brokers, so
each needs a listener that knows the outside addresses. AMQP forwards instead, and uses its ordinary port.
*/}}
{{- define "geminga.externalPorts" -}}
{{- $ports := dict "kafka" 9094 "pulsar" 6652 "amqp" (empty .Values.tls.secret | ternary 5672 5671) }}
{{- if .Values.external.enabled }}
{{- range .Values.external.protocols }}
{{ . }}: {{ get $ports . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The value of the setting `listeners`. Kubernetes fills in $(POD) and $(POD_INDEX). */}}
{{- define "geminga.listeners" -}}
{{- $external := .Values.external }}
{{- $listeners := list }}
{{- range $protocol, $port := omit (include "geminga.externalPorts" . | fromYaml) "amqp" }}
  {{- $scheme := empty $.Values.tls.secret | ternary $protocol (printf "%s+ssl" $protocol) }}
  {{- $address := printf "$(POD).%s:%d" $external.host (int $port) }}
  {{- if eq $external.type "NodePort" }}
    {{- /* A pod's template cannot add, so the pod's index becomes the port's last digit. */}}
    {{- $tens := div (get $external.firstNodePorts $protocol) 10 }}
    {{- $address = printf "%s:%d$(POD_INDEX)?port=%d" $external.host $tens (int $port) }}
  {{- end }}
  {{- $listeners = append $listeners (printf "external=%s://%s" $scheme $address) }}
{{- end }}
{{- join "," $listeners }}
{{- end -}}
