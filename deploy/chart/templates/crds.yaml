{{- /*
Only those that the cluster lacks: from crds/, Helm 4 would apply them over Multus's, and fail on the conflict.
The manifests have none, since users delete what those list. Values that are reused from an earlier release lack the key.
*/ -}}
{{- if and (include "cleat.multiNetwork" .) (not .Values.uninstall) (ne (toString .Values.multiNetwork.crds) "false") }}
{{- range $_, $file := .Files.Glob "kinds/*.yaml" }}
{{- if not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (toString $file | fromYaml).metadata.name) }}
---
{{ toString $file | trim }}
{{- end }}
{{- end }}
{{- end }}
