{{- $name := include "geminga.name" . }}
{{- $ports := include "geminga.clientPorts" . | fromYaml }}
{{- $adminPort := include "geminga.adminPort" . }}
# A client's first connection goes to any ready broker, which sends the client on to the leaders.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "geminga.labels" . | nindent 4 }}
spec:
  selector: {{- include "geminga.selector" . | nindent 4 }}
  ports:
    {{- range $port, $number := $ports }}
    - {name: {{ $port }}, port: {{ $number }}, targetPort: {{ $port }}}
    {{- end }}
---
# Gives each broker a stable name. No broker is ready until the cluster has formed, so the names must resolve before that.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-brokers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "geminga.labels" . | nindent 4 }}
    app.kubernetes.io/component: brokers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "geminga.selector" . | nindent 4 }}
  ports:
    - {name: {{ $adminPort }}, port: {{ get $ports $adminPort }}, targetPort: {{ $adminPort }}}
    {{- if include "geminga.isCluster" . }}
    - {name: peer, port: 6660, targetPort: peer}
    {{- end }}
