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
