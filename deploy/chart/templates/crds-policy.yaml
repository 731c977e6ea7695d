{{- /* Only those that the cluster lacks, as in crds.yaml. */ -}}
{{- if and (include "cleat.networkPolicy" .) (not .Values.uninstall) (dig "crds" false (.Values.networkPolicy | default dict)) }}
{{- range $_, $file := .Files.Glob "kinds/policy/*.yaml" }}
{{- if not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (toString $file | fromYaml).metadata.name) }}
---
{{ toString $file | trim }}
{{- end }}
{{- end }}
{{- end }}
