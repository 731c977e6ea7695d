{{- /* Only those that the cluster lacks. */ -}}
{{- if and (eq .Values.mode "calico") (not .Values.uninstall) (.Values.calico).crds }}
{{- range $_, $file := .Files.Glob "kinds/calico/*.yaml" }}
{{- if not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (toString $file | fromYaml).metadata.name) }}
---
{{ toString $file | trim }}
{{- end }}
{{- end }}
{{- end }}
