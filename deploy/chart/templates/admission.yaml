{{- $writes := or (include "cleat.multiNetwork" .) (ne .Values.mode "plugins") }}
{{- if and $writes (include "cleat.admissionPolicy" .) }}
{{- /* The agent completes the prefix in the same way. */}}
{{- $prefix := regexFind "-kube-annotation-prefix[= ][^ ]+" (join " " .Values.extraArgs) | trimPrefix "-kube-annotation-prefix" | trimAll "= " | default "flannel.alpha.coreos.com" }}
{{- if not (contains "/" $prefix) }}
{{- $prefix = print $prefix "/" }}
{{- else if not (regexMatch "[/-]$" $prefix) }}
{{- $prefix = print $prefix "-" }}
{{- end }}
{{- $nodeKeys := list "cleat.pool-addresses" }}
{{- if eq .Values.mode "calico" }}
{{- range list "IPv4Address" "IPv6Address" "IPv4IPIPTunnelAddr" "IPv4VXLANTunnelAddr" "IPv6VXLANTunnelAddr" "Interfaces" }}
{{- $nodeKeys = append $nodeKeys (print "projectcalico.org/" .) }}
{{- end }}
{{- else if ne .Values.mode "plugins" }}
{{- range list "kube-subnet-manager" "backend-type" "public-ip" "public-ipv6" "backend-data" "backend-v6-data" "backend-change" }}
{{- $nodeKeys = append $nodeKeys (print $prefix .) }}
{{- end }}
{{- end }}
{{- $podKeys := list }}
{{- if include "cleat.multiNetwork" . }}
{{- $podKeys = list "k8s.v1.cni.cncf.io/network-status" }}
{{- end }}
{{- if has .Values.mode (list "overlay" "calico") }}
{{- $podKeys = concat $podKeys (list "cni.projectcalico.org/podIP" "cni.projectcalico.org/podIPs" "cni.projectcalico.org/containerID") }}
{{- end }}
# RBAC cannot tell one node's agent from another's, nor an annotation from a label or an address.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
      {{- if $podKeys }}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
      {{- end }}
      {{- if or $podKeys (include "cleat.networkPolicy" .) }}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
      {{- end }}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == {{ printf "system:serviceaccount:%s:%s" .Release.Namespace .Release.Name | toJson }}
  variables:
    - name: new
      expression: dyn(object)
    # An event has no earlier version.
    - name: old
      expression: "oldObject == null ? dyn(object) : dyn(oldObject)"
    - name: kind
      expression: request.kind.kind
    - name: node
      expression: >-
        variables.kind == "Node" ? variables.old.metadata.name :
        variables.kind == "Pod" ? variables.old.spec.?nodeName.orValue("") : variables.old.?source.?host.orValue("")
    - name: keys
      expression: >-
        variables.kind == "Node" ? {{ toJson $nodeKeys }} : {{ toJson $podKeys }}
    - name: newAnnotations
      expression: variables.new.metadata.?annotations.orValue({})
    - name: oldAnnotations
      expression: variables.old.metadata.?annotations.orValue({})
    - name: newStatus
      expression: variables.new.?status.orValue({})
    - name: oldStatus
      expression: variables.old.?status.orValue({})
  validations:
    # Every token that a node can get names the node. Only an administrator can make one that does not.
    - expression: >-
        !has(request.userInfo.extra) || !("authentication.kubernetes.io/node-name" in request.userInfo.extra) ||
        request.userInfo.extra["authentication.kubernetes.io/node-name"][0] == variables.node ||
        variables.kind == "Event" && variables.node == ""
      message: Cleat's agent may write only about its own node and what runs there
      reason: Forbidden
    - expression: >-
        [variables.newAnnotations, variables.oldAnnotations].all(annotations, annotations.all(key,
          key in variables.keys || variables.newAnnotations[?key] == variables.oldAnnotations[?key]))
      message: Cleat's agent may change only Cleat's own annotations
      reason: Forbidden
    - expression: >-
        [variables.new.metadata, variables.old.metadata].all(metadata, metadata.all(key,
          key in ["annotations", "managedFields", "resourceVersion"] || variables.new.metadata[?key] == variables.old.metadata[?key]))
      message: Cleat's agent may not change labels or other metadata
      reason: Forbidden
    - expression: >-
        [variables.newStatus, variables.oldStatus].all(status, status.all(key,
          key == "conditions" || variables.newStatus[?key] == variables.oldStatus[?key])) &&
        [variables.newStatus, variables.oldStatus].all(status, status.?conditions.orValue([]).all(condition,
          condition.type == (variables.kind == "Node" ? "NetworkUnavailable" : "cleat.secondary-addresses") ||
          condition in variables.newStatus.?conditions.orValue([]) && condition in variables.oldStatus.?conditions.orValue([])))
      message: Cleat's agent may change no status but its node's condition NetworkUnavailable and a pod's condition cleat.secondary-addresses
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Name }}
  validationActions: [Deny]
{{- end }}
