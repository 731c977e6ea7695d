{{- define "cleat.labels" -}}
app.kubernetes.io/name: cleat
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "cleat.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}
