{{- if and (eq .Values.mode "calico") (include "cleat.admissionPolicy" .) }}
# Every agent writes to any block, as it may borrow from one or free a deleted node's. It can claim only for its own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-calico
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [crd.projectcalico.org], apiVersions: [v1], operations: [CREATE], resources: [ippools]}
      - {apiGroups: [crd.projectcalico.org], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [ipamblocks, blockaffinities]}
      - {apiGroups: [crd.projectcalico.org], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [hostendpoints]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == {{ printf "system:serviceaccount:%s:%s" .Release.Namespace .Release.Name | toJson }}
  variables:
    - name: kind
      expression: request.kind.kind
    # Only an administrator can make a token that names no node.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - name: new
      expression: "object == null ? dyn({}) : dyn(object).spec"
    - name: old
      expression: "oldObject == null ? dyn({}) : dyn(oldObject).spec"
  validations:
    - expression: >-
        variables.kind != "IPPool" || dyn(object).metadata.name in ["default-ipv4-ippool", "default-ipv6-ippool"]
      message: Cleat's agent may create only the cluster's first pools
      reason: Forbidden
    - expression: >-
        variables.kind != "IPAMBlock" || variables.node == "" ||
        variables.new.?affinity.orValue("") in ["", "host:" + string(variables.node), string(variables.old.?affinity.orValue(""))]
      message: Cleat's agent may claim a block only for its own node
      reason: Forbidden
    - expression: >-
        variables.kind != "BlockAffinity" || variables.node == "" || variables.new.node == variables.node ||
        variables.new.node == variables.old.?node.orValue("") && variables.new.cidr == variables.old.?cidr.orValue("")
      message: Cleat's agent may claim a block only for its own node
      reason: Forbidden
    - expression: >-
        variables.kind != "HostEndpoint" || variables.node == "" ||
        (object == null || variables.new.?node.orValue("") == variables.node) &&
        (oldObject == null || variables.old.?node.orValue("") == variables.node)
      message: Cleat's agent may write only its own node's HostEndpoints
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-calico
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Name }}-calico
  validationActions: [Deny]
{{- end }}
