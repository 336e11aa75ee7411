{{- $external := .Values.external }}
{{- $isNodePort := eq $external.type "NodePort" }}
{{- range $index := until ($external.enabled | ternary (int .Values.brokers) 0) }}
{{- $pod := printf "%s-%d" (include "geminga.name" $) $index }}
{{- $annotations := deepCopy $external.annotations }}
{{- if not $isNodePort }}
{{- $_ := set $annotations "external-dns.alpha.kubernetes.io/hostname" (printf "%s.%s" $pod $external.host) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $pod }}-external
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "geminga.labels" $ | nindent 4 }}
    app.kubernetes.io/component: external
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $external.type }}
  # A broker can lead one shard while it still catches up on another.
  publishNotReadyAddresses: true
  {{- with $external.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- include "geminga.selector" $ | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $pod }}
  ports:
    {{- range $protocol, $port := include "geminga.externalPorts" $ | fromYaml }}
    - name: {{ $protocol }}
      port: {{ $port }}
      targetPort: {{ $port }}
      {{- if $isNodePort }}
      nodePort: {{ add (get $external.firstNodePorts $protocol) $index }}
      {{- end }}
    {{- end }}
{{- end }}
