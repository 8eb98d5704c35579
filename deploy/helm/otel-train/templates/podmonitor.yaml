{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "otel-train.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "otel-train.selected" (list . "podMonitorSelector") | nindent 4 }}
spec:
  {{- with .Values.podMonitor }}
  namespaceSelector:
    {{- if .namespaces }}
    matchNames: {{ toJson .namespaces }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels: {{ toJson .matchLabels }}
  podMetricsEndpoints:
    - port: {{ .port | quote }}
      path: /metrics
      interval: {{ .interval | quote }}
  {{- end }}
{{- end }}
