# Rendered from deploy/chart by `make manifests`. See docs/reference/chart.md.
---
# Source: cleat/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cleat
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
---
# Source: cleat/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: cleat
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
data:
  net-conf.json: |
    {
      "Backend": {
        "Type": "vxlan"
      }
    }

---
# Source: cleat/templates/rbac-policy.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat-policy
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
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
---
# Source: cleat/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # The node's annotations, which also list its addresses from Whereabouts' pools, and its NetworkUnavailable condition.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # The plugins read a pod's annotations and a node's podCIDRs, and write network-status and podIP.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # A flow names the Service that its client has dialled.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  # Cleat does not take Calico's place while any of these exists.
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [networkpolicies, globalnetworkpolicies, ipamblocks]
    verbs: [list]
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
---
# Source: cleat/templates/rbac-policy.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-policy
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cleat-policy
subjects:
  - kind: ServiceAccount
    name: cleat
    namespace: kube-system

---
# Source: cleat/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cleat
subjects:
  - kind: ServiceAccount
    name: cleat
    namespace: kube-system
---
# Source: cleat/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cleat-whereabouts
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
rules:
  - apiGroups: [whereabouts.cni.cncf.io]
    resources: [ippools]
    verbs: [get, list, create, patch]
  - apiGroups: [whereabouts.cni.cncf.io]
    resources: [overlappingrangeipreservations]
    verbs: [get, list, create, delete]
---
# Source: cleat/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cleat-whereabouts
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cleat-whereabouts
subjects:
  - kind: ServiceAccount
    name: cleat
    namespace: kube-system

---
# Source: cleat/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cleat
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cleat
      app.kubernetes.io/instance: cleat
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cleat
        app.kubernetes.io/instance: cleat
      annotations:
        # The agent reads net-conf.json once, so a change must restart it.
        checksum/net-conf: "b24055b1b6b1ae3d479ef6d6d80aee259441c49f4042aabc7b79acd25860cf13"
    spec:
      hostNetwork: true
      hostPID: true
      serviceAccountName: cleat
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: cleatd
          image: "cleat.invalid/cleat:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/cleatd]
          args:
            # Every path but those of the ConfigMaps' files is the node's own.
            - --host-root=/host
            - "--cni-bin-dir=/opt/cni/bin"
            - "--cni-conf-dir=/etc/cni/net.d"
            - "--healthz-ip=127.0.0.1"
            - --healthz-port=9765
            - --uninstall
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # For `kubectl exec ... -- /cleat`.
            - name: CLEAT_BIN_DIR
              value: "/opt/cni/bin"
            - name: CLEAT_CONF_DIR
              value: "/etc/cni/net.d"
          ports:
            - name: health
              containerPort: 9765
          # The kubelet shares the node's loopback.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: health, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: health, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 50m
              memory: 80Mi
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: host
              mountPath: /host
              # Pods' namespaces are mounted after the agent has started.
              mountPropagation: HostToContainer
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}

---
# Source: cleat/templates/admission.yaml
# RBAC cannot tell one node's agent from another's, nor an annotation from a label or an address.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:kube-system:cleat"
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
        variables.kind == "Node" ? ["cleat.pool-addresses","flannel.alpha.coreos.com/kube-subnet-manager","flannel.alpha.coreos.com/backend-type","flannel.alpha.coreos.com/public-ip","flannel.alpha.coreos.com/public-ipv6","flannel.alpha.coreos.com/backend-data","flannel.alpha.coreos.com/backend-v6-data","flannel.alpha.coreos.com/backend-change"] : ["k8s.v1.cni.cncf.io/network-status","cni.projectcalico.org/podIP","cni.projectcalico.org/podIPs","cni.projectcalico.org/containerID"]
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
# Source: cleat/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat
  labels:
    app.kubernetes.io/name: cleat
    app.kubernetes.io/instance: cleat
spec:
  policyName: cleat
  validationActions: [Deny]
