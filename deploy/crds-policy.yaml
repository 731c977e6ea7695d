# Rendered from deploy/chart by `make manifests`. See docs/reference/chart.md.
# `kubectl delete` of this file takes all policies of these kinds with it.
---
# Source: cleat/templates/crds-policy.yaml
# The schema of network-policy-api v0.3.1, with its experimental fields. It needs Kubernetes 1.31.
# Deleting this deletes every ClusterNetworkPolicy in the cluster.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusternetworkpolicies.policy.networking.k8s.io
  annotations:
    api-approved.kubernetes.io: https://github.com/kubernetes-sigs/network-policy-api/pull/347
    policy.networking.k8s.io/bundle-version: v0.3.1
    policy.networking.k8s.io/channel: experimental
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: policy.networking.k8s.io
  scope: Cluster
  names:
    kind: ClusterNetworkPolicy
    listKind: ClusterNetworkPolicyList
    plural: clusternetworkpolicies
    singular: clusternetworkpolicy
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns: &columns
        - {name: Tier, type: string, jsonPath: .spec.tier}
        - {name: Priority, type: string, jsonPath: .spec.priority}
        - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema: &schema
        openAPIV3Schema:
          type: object
          required: [metadata, spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [priority, subject, tier]
              properties:
                tier:
                  description: Admin comes before NetworkPolicies, and Baseline after them.
                  type: string
                  enum: [Admin, Baseline]
                priority:
                  description: Within a tier, the lowest number comes first.
                  type: integer
                  format: int32
                  minimum: 0
                  maximum: 1000
                subject: &podSet
                  description: Whole namespaces, or some pods in them.
                  type: object
                  minProperties: 1
                  maxProperties: 1
                  properties:
                    namespaces: &selector
                      type: object
                      x-kubernetes-map-type: atomic
                      properties:
                        matchLabels: {type: object, additionalProperties: {type: string}}
                        matchExpressions:
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: object
                            required: [key, operator]
                            properties:
                              key: {type: string}
                              operator: {type: string}
                              values: {type: array, x-kubernetes-list-type: atomic, items: {type: string}}
                    pods: &pods
                      type: object
                      required: [podSelector]
                      properties:
                        namespaceSelector: *selector
                        podSelector: *selector
                ingress:
                  description: Rules for connections to the subject. The first that matches decides.
                  type: array
                  maxItems: 25
                  items:
                    type: object
                    required: [action, from]
                    properties:
                      name: &name {type: string, maxLength: 100}
                      action: &action
                        description: Accept and Deny are final. Pass skips the rest of the tier.
                        type: string
                        enum: [Accept, Deny, Pass]
                      from: {type: array, minItems: 1, maxItems: 25, items: *podSet}
                      protocols: &protocols
                        description: Without this list, the rule matches all traffic.
                        type: array
                        minItems: 1
                        maxItems: 25
                        items:
                          type: object
                          minProperties: 1
                          maxProperties: 1
                          properties:
                            destinationNamedPort: {type: string}
                            tcp: &ports
                              type: object
                              minProperties: 1
                              properties:
                                destinationPort:
                                  type: object
                                  minProperties: 1
                                  maxProperties: 1
                                  properties:
                                    number: &port {type: integer, format: int32, minimum: 1, maximum: 65535}
                                    range:
                                      type: object
                                      required: [end, start]
                                      properties: {start: *port, end: *port}
                                      x-kubernetes-validations:
                                        - {rule: self.start < self.end, message: a range must end after it starts}
                            udp: *ports
                            sctp: *ports
                egress:
                  description: Rules for connections from the subject. The first that matches decides.
                  type: array
                  maxItems: 25
                  items:
                    type: object
                    required: [action, to]
                    x-kubernetes-validations:
                      - rule: >-
                          !has(self.protocols) || self.protocols.all(entry, !has(entry.destinationNamedPort)) ||
                          self.to.all(peer, has(peer.namespaces) || has(peer.pods))
                        message: only pods have named ports, so every peer must be namespaces or pods
                    properties:
                      name: *name
                      action: *action
                      protocols: *protocols
                      to:
                        type: array
                        minItems: 1
                        maxItems: 25
                        items:
                          type: object
                          minProperties: 1
                          maxProperties: 1
                          properties:
                            namespaces: *selector
                            pods: *pods
                            nodes: *selector
                            networks:
                              type: array
                              minItems: 1
                              maxItems: 25
                              x-kubernetes-list-type: set
                              items:
                                type: string
                                maxLength: 43
                                x-kubernetes-validations:
                                  - rule: isCIDR(self) && cidr(self) == cidr(self).masked()
                                    message: a network must be a CIDR with no host bits set
                            domainNames:
                              description: DNS names, for an Accept rule. A leading "*." stands for one or more labels.
                              type: array
                              minItems: 1
                              maxItems: 25
                              x-kubernetes-list-type: set
                              items:
                                type: string
                                pattern: '^(\*\.)?([a-zA-Z0-9]([-a-zA-Z0-9_]*[a-zA-Z0-9])?\.)+[a-zA-Z0-9]([-a-zA-Z0-9_]*[a-zA-Z0-9])?\.?$'
            status:
              type: object
              required: [conditions]
              properties:
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [lastTransitionTime, message, reason, status, type]
                    properties:
                      type:
                        type: string
                        maxLength: 316
                        pattern: '^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$'
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string, minLength: 1, maxLength: 1024, pattern: '^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$'}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      lastTransitionTime: {type: string, format: date-time}
    - name: v1alpha2
      served: true
      storage: false
      subresources: {status: {}}
      additionalPrinterColumns: *columns
      schema: *schema
---
# Source: cleat/templates/crds-policy.yaml
# The names and fields of the Network Plumbing Working Group's MultiNetworkPolicy v1beta1.
# Deleting this deletes every MultiNetworkPolicy in the cluster.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: multi-networkpolicies.k8s.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names:
    kind: MultiNetworkPolicy
    plural: multi-networkpolicies
    singular: multi-networkpolicy
    shortNames: [multi-policy]
  versions:
    - name: v1beta1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Networks, type: string, jsonPath: '.metadata.annotations.k8s\.v1\.cni\.cncf\.io/policy-for'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: A NetworkPolicy for the secondary networks that the annotation k8s.v1.cni.cncf.io/policy-for lists.
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [podSelector]
              properties:
                podSelector: &selector
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                policyTypes: {type: array, items: {type: string, enum: [Ingress, Egress]}}
                ingress:
                  type: array
                  items:
                    type: object
                    properties:
                      from: &peers
                        type: array
                        items:
                          type: object
                          properties:
                            podSelector: *selector
                            namespaceSelector: *selector
                            ipBlock:
                              type: object
                              required: [cidr]
                              properties:
                                cidr: {type: string}
                                except: {type: array, items: {type: string}}
                      ports: &ports
                        type: array
                        items:
                          type: object
                          properties:
                            protocol: {type: string, enum: [TCP, UDP, SCTP]}
                            port: {x-kubernetes-int-or-string: true}
                            endPort: {type: integer, format: int32, minimum: 1, maximum: 65535}
                egress:
                  type: array
                  items:
                    type: object
                    properties:
                      to: *peers
                      ports: *ports
