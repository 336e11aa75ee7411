{{- /* A single broker has no budget, since one would either allow everything or block every drain of its node. */}}
{{- if include "geminga.isCluster" . }}
# A broker is ready once its replicas have caught up, so draining nodes never takes a shard's majority.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "geminga.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "geminga.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "geminga.selector" . | nindent 6 }}
{{- end }}
