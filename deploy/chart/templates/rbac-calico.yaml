{{- if and (eq .Values.mode "calico") (not .Values.uninstall) }}
{{- $read := list "ippools" "ipamconfigs" "ipreservations" "felixconfigurations" "kubecontrollersconfigurations" "bgpconfigurations" "bgppeers" "bgpfilters" }}
{{- $read = concat $read (list "tiers" "networkpolicies" "globalnetworkpolicies" "networksets" "globalnetworksets" "clusterinformations") }}
{{- $read = concat $read (list "stagednetworkpolicies" "stagedglobalnetworkpolicies" "stagedkubernetesnetworkpolicies") }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-calico
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
rules:
  - apiGroups: [crd.projectcalico.org]
    resources:
      {{- toYaml $read | nindent 6 }}
    verbs: [get, list, watch]
  # Addresses, and the node's automatic HostEndpoints.
  - apiGroups: [crd.projectcalico.org]
    resources: [ipamblocks, blockaffinities, ipamhandles, hostendpoints]
    verbs: [get, list, watch, create, update, delete]
  {{- if or (.Values.calico.pool).cidr (.Values.calico.pool).ipv6Cidr }}
  # The first pool.
  - apiGroups: [crd.projectcalico.org]
    resources: [ippools]
    verbs: [create]
  {{- end }}
  # Older releases of Calico lack some kinds. The agent starts to follow one as soon as it is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      {{- range append $read "hostendpoints" }}
      - {{ . }}.crd.projectcalico.org
      {{- end }}
    verbs: [list, watch]
  # Policies select by service accounts and Services, and BGP advertises Services.
  - apiGroups: [""]
    resources: [serviceaccounts, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # The node mesh runs for as long as calico-node needs it.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [calico-node]
    verbs: [list, watch]
  # The preflight reads how Calico is set up.
  - apiGroups: [crd.projectcalico.org]
    resources: [caliconodestatuses]
    verbs: [get, list]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [canal]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [calico-config, canal-config, cni-config]
    verbs: [get, list]
  - apiGroups: [operator.tigera.io]
    resources: [installations]
    verbs: [list]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [ippools.projectcalico.org]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}-calico
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Name }}-calico
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}
    namespace: {{ .Release.Namespace }}
{{- end }}
