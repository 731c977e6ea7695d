{{- if (.Values.viewer).enabled }}
{{- $name := print .Release.Name "-viewer" }}
# `kubectl cleat` runs `/cleat query` in the agents' pods. RBAC can allow only every command in every pod of a namespace,
# so this policy confines whoever has that right from the Role below.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/exec]}
  matchConditions:
    - name: viewer
      expression: authorizer.group("cleat").resource("agents").namespace(request.namespace).check("query").allowed()
    # Whoever may start a pod there needs no exec to get a shell.
    - name: no-administrator
      expression: '!authorizer.group("").resource("pods").namespace(request.namespace).check("create").allowed()'
  validations:
    - expression: >-
        object.?container.orValue("") == "cleatd" && !object.?tty.orValue(false) &&
        size(object.command) == 3 && object.command[0] == "/cleat" && object.command[1] == "query"
      message: the role {{ $name }} allows only the queries of kubectl cleat
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # No such resource exists. The policy above knows a viewer by this right.
  - apiGroups: [cleat]
    resources: [agents]
    verbs: [query]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, pods]
    verbs: [get, list]
  # Their selectors say which pods are one workload.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [list]
{{- with .Values.viewer.subjects }}
{{- /* Helm makes a policy after the bindings. The first look-up fails where Helm only renders, and cannot tell. */}}
{{- if and (lookup "v1" "Namespace" "" "kube-system") (not (lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicyBinding" "" $name)) }}
{{- fail "viewer.subjects would have a shell until the policy that confines them exists; set only viewer.enabled=true now, and viewer.subjects in the next upgrade" }}
{{- end }}
{{- range $kind := list "Role" "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels:
    {{- include "cleat.labels" $ | nindent 4 }}
  annotations:
    argocd.argoproj.io/sync-wave: "1"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  {{- toYaml $.Values.viewer.subjects | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
