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
