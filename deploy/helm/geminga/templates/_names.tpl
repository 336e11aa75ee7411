{{/* The StatefulSet's name. Its limit leaves room for the suffixes of Services and of Kubernetes' revision labels. */}}
{{- define "geminga.name" -}}
{{- contains "geminga" .Release.Name | ternary .Release.Name (printf "%s-geminga" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{/* The domain under which each pod has a stable name. */}}
{{- define "geminga.domain" -}}
{{ include "geminga.name" . }}-brokers.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* The name at which clients inside the Kubernetes cluster start. */}}
{{- define "geminga.host" -}}
{{ include "geminga.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{- define "geminga.selector" -}}
app.kubernetes.io/name: geminga
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "geminga.labels" -}}
{{ include "geminga.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}

{{/* This is empty for a single broker. */}}
{{- define "geminga.isCluster" -}}
{{- if gt (int .Values.brokers) 1 }}true{{ end -}}
{{- end -}}
