{{- /* Only those that the cluster lacks, as in crds.yaml. */ -}}
{{- if and (eq .Values.mode "calico") (not .Values.uninstall) (.Values.calico).crds }}
{{- range $plural, $kind := (.Files.Get "kinds/calico/kinds.yaml" | fromYaml).kinds }}
{{- $name := print $plural ".crd.projectcalico.org" }}
{{- if not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name) }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: {{ $kind.namespaced | default false | ternary "Namespaced" "Cluster" }}
  names: {kind: {{ $kind.kind }}, plural: {{ $plural }}, singular: {{ lower $kind.kind }}}
  versions:
    - name: v1
      served: true
      storage: true
      {{- if $kind.status }}
      subresources: {status: {}}
      {{- end }}
      {{- with $kind.columns }}
      additionalPrinterColumns:
        {{- range append . (dict "name" "Age" "type" "date" "jsonPath" ".metadata.creationTimestamp") }}
        - {name: {{ .name }}, type: {{ .type }}, jsonPath: {{ .jsonPath }}}
        {{- end }}
      {{- end }}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              {{- toYaml $kind.spec | nindent 14 }}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
{{- end }}
{{- end }}
