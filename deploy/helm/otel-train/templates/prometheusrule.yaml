{{- if .Values.rules.enabled }}
{{- $text := .Files.Get "files/rules.yaml" }}
{{- range $name, $value := .Values.thresholds }}
{{- $text = replace (printf "${%s}" $name) (toJson $value) $text }}
{{- end }}
{{- $text = replace "${trendSeconds}" (mul 4 .Values.thresholds.intervalSeconds | min 120 | toString) $text }}
{{- with .Values.rules.prometheusUrl }}
{{- $text = replace "{{ $externalURL }}" . $text }}
{{- end }}
{{- $kept := concat (list "") .Values.rules.keepLabels }}
{{- range .Values.podMonitor.podLabels }}
{{- $kept = append $kept (regexReplaceAll "[^A-Za-z0-9_]" . "_") }}
{{- end }}
{{- $text = replace "${keepLabels}" (uniq $kept | join ", ") $text }}
{{- $groups := (fromYaml $text).groups }}
{{- range $group := $groups }}
{{- $rules := list }}
{{- range .rules }}
{{- if .alert }}
{{- $_ := set .labels "severity" (include "otel-train.severity" (list $ .)) }}
{{- if $.Values.rules.runbookUrl }}
{{- $_ := set .annotations "runbook_url" (print $.Values.rules.runbookUrl "#" (lower .alert)) }}
{{- end }}
{{- if $.Values.rules.grafanaUrl }}
{{- $link := print (trimSuffix "/" $.Values.rules.grafanaUrl) .annotations.dashboard_url }}
{{- $_ := set .annotations "dashboard_url" $link }}
{{- else }}
{{- $_ := unset .annotations "dashboard_url" }}
{{- end }}
{{- end }}
{{- if not (has .alert $.Values.rules.disabledAlerts) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $rules }}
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
    {{- toYaml $groups | nindent 4 }}
{{- end }}
