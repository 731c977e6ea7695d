# Rendered from deploy/chart by `make manifests`. See docs/reference/chart.md.
# `kubectl delete` of this file takes all network definitions and IP pools with it.
---
# Source: cleat/templates/crds.yaml
# Deleting this deletes the pools, and no pod gets an address from one until it is back.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ippools.whereabouts.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: whereabouts.cni.cncf.io
  scope: Namespaced
  names:
    kind: IPPool
    plural: ippools
    singular: ippool
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              # This may replace another release's schema, whose fields must survive.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                range:
                  description: The pool's subnet.
                  type: string
                allocations:
                  description: The addresses in use, by their offset in the range.
                  type: object
                  additionalProperties:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      id: {type: string}
                      podref: {type: string}
                      ifname: {type: string}
---
# Source: cleat/templates/crds.yaml
# Deleting this deletes every definition of a network in the cluster.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: network-attachment-definitions.k8s.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names:
    kind: NetworkAttachmentDefinition
    plural: network-attachment-definitions
    singular: network-attachment-definition
    shortNames: [net-attach-def, nad]
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              # This may replace another release's schema, whose fields must survive.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                config:
                  description: A CNI configuration or list, as JSON. If empty, the node's file with this network's name counts.
                  type: string
---
# Source: cleat/templates/crds.yaml
# Each of these objects keeps an address from the other pools that cover it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: overlappingrangeipreservations.whereabouts.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: whereabouts.cni.cncf.io
  scope: Namespaced
  names:
    kind: OverlappingRangeIPReservation
    plural: overlappingrangeipreservations
    singular: overlappingrangeipreservation
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              # This may replace another release's schema, whose fields must survive.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                containerid: {type: string}
                podref: {type: string}
                ifname: {type: string}
