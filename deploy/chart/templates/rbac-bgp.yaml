{{- if and (eq .Values.mode "calico") .Values.calico.bgp.secrets }}
{{- $namespace := .Values.calico.bgp.secretNamespace | default .Release.Namespace -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-bgp-passwords
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson .Values.calico.bgp.secrets }}
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-bgp-passwords
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ .Release.Name }}-bgp-passwords
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}
    namespace: {{ .Release.Namespace }}
{{- end }}
