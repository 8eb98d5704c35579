{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ print (include "otel-train.name" $) "-" (base $path | trimSuffix ".json") | quote }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "otel-train.labels" (list $ $.Values.dashboards.labels) | nindent 4 }}
  annotations: {{ toJson $.Values.dashboards.annotations }}
data:
  otel-train-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
