{{- if and (has .Values.mode (list "overlay" "flannel")) (not .Values.existingConfigMap) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
data:
  net-conf.json: |
    {{- toPrettyJson .Values.netConf | nindent 4 }}
{{- end }}
{{- with .Values.multiNetwork.multusConfig }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-multus
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "cleat.labels" $ | nindent 4 }}
data:
  daemon-config.json: |
    {{- toPrettyJson . | nindent 4 }}
{{- end }}
