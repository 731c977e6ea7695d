{{- /*
Only those that the cluster lacks: from crds/, Helm 4 would apply them over Multus's, and fail on the conflict.
The uninstaller's manifest has none, since users delete what it lists.
*/ -}}
{{- if and (include "cleat.multiNetwork" .) (not .Values.uninstall) }}
{{- range $_, $file := .Files.Glob "kinds/*.yaml" }}
{{- if not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (toString $file | fromYaml).metadata.name) }}
---
{{ toString $file | trim }}
{{- end }}
{{- end }}
{{- end }}
