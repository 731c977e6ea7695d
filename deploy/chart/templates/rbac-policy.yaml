{{- /*
An agent with no flag goes on enforcing, so in mode flannel these rights outlast a rollback to values
that do not mention NetworkPolicy. Turning it off empties the role, and uninstalling lets it go.
*/ -}}
{{- $on := include "cleat.networkPolicy" . }}
{{- $flannel := eq .Values.mode "flannel" }}
{{- if or $on (and $flannel (or .Values.uninstall (eq (include "cleat.networkPolicySetting" .) "false"))) }}
{{- $kept := and $on $flannel (not .Values.uninstall) }}
{{- range list "ClusterRole" "ClusterRoleBinding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}
metadata:
  name: {{ $.Release.Name }}-policy
  labels:
    {{- include "cleat.labels" $ | nindent 4 }}
  {{- if $kept }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
  {{- end }}
{{- if eq . "ClusterRoleBinding" }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $.Release.Name }}-policy
subjects:
  - kind: ServiceAccount
    name: {{ $.Release.Name }}
    namespace: {{ $.Release.Namespace }}
{{- else if $on }}
rules:
  # NetworkPolicy selects by the labels of every pod and namespace.
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies, adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [multi-networkpolicies]
    verbs: [list, watch]
  # The agent starts to follow one of these kinds as soon as it is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - clusternetworkpolicies.policy.networking.k8s.io
      - adminnetworkpolicies.policy.networking.k8s.io
      - baselineadminnetworkpolicies.policy.networking.k8s.io
      - multi-networkpolicies.k8s.cni.cncf.io
    verbs: [list, watch]
  # A policy's status, and an event, say if it cannot be enforced as it is written.
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies/status, adminnetworkpolicies/status, baselineadminnetworkpolicies/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # `cleat explain` follows a Service to its endpoints.
  - apiGroups: [""]
    resources: [services]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
{{- else }}
rules: []
{{- end }}
{{- end }}
{{- end }}
