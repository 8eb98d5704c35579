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
  podTargetLabels: {{ toJson .podLabels }}
  podMetricsEndpoints:
    - port: {{ .port | quote }}
      path: /metrics
      interval: {{ .interval | quote }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        # The Job that made the pod, which stays the same when the pod is replaced.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_controller_name], targetLabel: workload}
        # A sharded Prometheus then keeps a namespace's pods, and so each run, on one shard.
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: __tmp_hash}
        # Marks the targets that are expected to have ranks, whatever the port is called.
        - {action: replace, replacement: otel-train, targetLabel: endpoint}
  {{- end }}
{{- end }}
