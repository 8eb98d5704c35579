{{- if .Values.rules.enabled }}
{{- $text := .Files.Get "files/rules.yaml" }}
{{- range $name, $value := .Values.thresholds }}
{{- $text = replace (printf "${%s}" $name) (toJson $value) $text }}
{{- end }}
{{- $text = replace "${keepLabels}" (prepend .Values.rules.keepLabels "" | join ", ") $text }}
{{- $group := (fromYaml $text).groups | first }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if and .alert $.Values.rules.runbookUrl }}
{{- $_ := set .annotations "runbook_url" (print $.Values.rules.runbookUrl "#" (lower .alert)) }}
{{- end }}
{{- if not (has .alert $.Values.rules.disabledAlerts) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "otel-train.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "otel-train.selected" (list . "ruleSelector") | nindent 4 }}
spec:
  groups:
    {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
