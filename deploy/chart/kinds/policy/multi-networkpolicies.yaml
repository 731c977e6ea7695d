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
