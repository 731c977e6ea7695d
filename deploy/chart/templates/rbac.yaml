{{- $multi := include "cleat.multiNetwork" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
{{- if or $multi (ne .Values.mode "plugins") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # The node's annotations, which also list its addresses from Whereabouts' pools, and its NetworkUnavailable condition.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- if or $multi (has .Values.mode (list "overlay" "calico")) }}
  # The plugins read a pod's annotations and a node's podCIDRs, and write network-status and podIP.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- end }}
  {{- if and (include "cleat.flows" .) (ne .Values.mode "plugins") }}
  # A flow names the Service that its client has dialled.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  {{- end }}
  {{- if eq .Values.mode "overlay" }}
  # Cleat does not take Calico's place while any of these exists.
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [networkpolicies, globalnetworkpolicies, ipamblocks]
    verbs: [list]
  {{- end }}
  {{- if $multi }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [network-attachment-definitions]
    verbs: [get]
  # An address is kept for a StatefulSet's pod for as long as the set has a place for it.
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Name }}
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}
    namespace: {{ .Release.Namespace }}
{{- end }}
{{- if $multi }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-whereabouts
  namespace: {{ .Values.whereabouts.namespace | quote }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
rules:
  - apiGroups: [whereabouts.cni.cncf.io]
    resources: [ippools]
    verbs: [get, list, create, patch]
  - apiGroups: [whereabouts.cni.cncf.io]
    resources: [overlappingrangeipreservations]
    verbs: [get, list, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-whereabouts
  namespace: {{ .Values.whereabouts.namespace | quote }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ .Release.Name }}-whereabouts
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}
    namespace: {{ .Release.Namespace }}
{{- end }}
