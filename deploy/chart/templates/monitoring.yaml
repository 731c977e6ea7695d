{{- /* After --reuse-values, an older release's values lack these keys, so their defaults are repeated here. */ -}}
{{- $values := ternary dict (.Values.monitoring | default dict) .Values.uninstall }}
{{- $namespace := $values.namespace | default .Release.Namespace }}
{{- $labels := merge (dict) ($values.labels | default dict) (include "cleat.labels" . | fromYaml) }}
{{- if ($values.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: [{{ quote .Release.Namespace }}]
  selector:
    matchLabels:
      {{- include "cleat.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      path: /metrics
      {{- with $values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      # The alerts and the dashboard go by these two labels.
      relabelings:
        - {action: replace, targetLabel: job, replacement: cleat}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
      {{- with $values.podMonitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- if ($values.alerts).enabled }}
{{- $group := first (.Files.Get "monitoring/alerts.yaml" | fromYaml).groups }}
{{- $disabled := $values.alerts.disabled | default list }}
{{- $rules := list }}
{{- $names := list }}
{{- range $rule := $group.rules }}
{{- $names = append $names .alert }}
{{- $_ := set . "labels" (merge (dict) ($values.alerts.labels | default dict) .labels) }}
{{- with $values.alerts.runbookURL }}
{{- $_ := set $rule.annotations "runbook_url" (print . "#" (lower $rule.alert)) }}
{{- end }}
{{- if not (has .alert $disabled) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- range $disabled }}
{{- if not (has . $names) }}
{{- fail (printf "monitoring.alerts.disabled: %q is not one of %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- if ($values.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ quote $namespace }}
  labels:
    {{- toYaml (merge (dict) $labels (dict "grafana_dashboard" "1")) | nindent 4 }}
  {{- with $values.dashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  cleat.json: |
    {{- .Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
