# Rendered from deploy/chart by `make manifests`. See docs/reference/chart.md.
# `kubectl delete` of this file takes all pools, addresses and policies of these kinds with it.
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bgpconfigurations.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: BGPConfiguration, plural: bgpconfigurations, singular: bgpconfiguration}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                asNumber:
                  maximum: 4294967295
                  minimum: 0
                  type: integer
                bindMode:
                  enum:
                  - None
                  - NodeIP
                  type: string
                communities:
                  items:
                    properties:
                      name:
                        type: string
                      value:
                        pattern: ^[0-9]+:[0-9]+(:[0-9]+)?$
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                listenPort:
                  maximum: 65535
                  minimum: 1
                  type: integer
                nodeMeshMaxRestartTime:
                  pattern: ^(0|([0-9]+(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                  type: string
                nodeMeshPassword:
                  properties:
                    secretKeyRef:
                      properties:
                        key:
                          type: string
                        name:
                          type: string
                        optional:
                          type: boolean
                      required:
                      - key
                      type: object
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nodeToNodeMeshEnabled:
                  type: boolean
                prefixAdvertisements:
                  items:
                    properties:
                      cidr:
                        anyOf:
                        - format: cidr
                        - format: ipv4
                        - format: ipv6
                        type: string
                      communities:
                        items:
                          type: string
                        type: array
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                serviceClusterIPs:
                  items:
                    properties:
                      cidr:
                        anyOf:
                        - format: cidr
                        - format: ipv4
                        - format: ipv6
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                serviceExternalIPs:
                  items:
                    properties:
                      cidr:
                        anyOf:
                        - format: cidr
                        - format: ipv4
                        - format: ipv6
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                serviceLoadBalancerIPs:
                  items:
                    properties:
                      cidr:
                        anyOf:
                        - format: cidr
                        - format: ipv4
                        - format: ipv6
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bgpfilters.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: BGPFilter, plural: bgpfilters, singular: bgpfilter}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                exportV4:
                  items:
                    maxProperties: 32
                    properties:
                      action:
                        enum:
                        - Accept
                        - Reject
                        type: string
                      cidr:
                        format: cidr
                        maxLength: 49
                        type: string
                      interface:
                        type: string
                      matchOperator:
                        enum:
                        - Equal
                        - NotEqual
                        - In
                        - NotIn
                        type: string
                      peerType:
                        enum:
                        - eBGP
                        - iBGP
                        type: string
                      prefixLength:
                        properties:
                          max:
                            maximum: 128
                            minimum: 0
                            type: integer
                          min:
                            maximum: 128
                            minimum: 0
                            type: integer
                        type: object
                      source:
                        enum:
                        - RemotePeers
                        type: string
                    required:
                    - action
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - message: cidr and matchOperator need each other
                      rule: has(self.cidr) == has(self.matchOperator)
                  maxItems: 4096
                  type: array
                exportV6:
                  items:
                    maxProperties: 32
                    properties:
                      action:
                        enum:
                        - Accept
                        - Reject
                        type: string
                      cidr:
                        format: cidr
                        maxLength: 49
                        type: string
                      interface:
                        type: string
                      matchOperator:
                        enum:
                        - Equal
                        - NotEqual
                        - In
                        - NotIn
                        type: string
                      peerType:
                        enum:
                        - eBGP
                        - iBGP
                        type: string
                      prefixLength:
                        properties:
                          max:
                            maximum: 128
                            minimum: 0
                            type: integer
                          min:
                            maximum: 128
                            minimum: 0
                            type: integer
                        type: object
                      source:
                        enum:
                        - RemotePeers
                        type: string
                    required:
                    - action
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - message: cidr and matchOperator need each other
                      rule: has(self.cidr) == has(self.matchOperator)
                  maxItems: 4096
                  type: array
                importV4:
                  items:
                    maxProperties: 32
                    properties:
                      action:
                        enum:
                        - Accept
                        - Reject
                        type: string
                      cidr:
                        format: cidr
                        maxLength: 49
                        type: string
                      interface:
                        type: string
                      matchOperator:
                        enum:
                        - Equal
                        - NotEqual
                        - In
                        - NotIn
                        type: string
                      peerType:
                        enum:
                        - eBGP
                        - iBGP
                        type: string
                      prefixLength:
                        properties:
                          max:
                            maximum: 128
                            minimum: 0
                            type: integer
                          min:
                            maximum: 128
                            minimum: 0
                            type: integer
                        type: object
                      source:
                        enum:
                        - RemotePeers
                        type: string
                    required:
                    - action
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - message: cidr and matchOperator need each other
                      rule: has(self.cidr) == has(self.matchOperator)
                  maxItems: 4096
                  type: array
                importV6:
                  items:
                    maxProperties: 32
                    properties:
                      action:
                        enum:
                        - Accept
                        - Reject
                        type: string
                      cidr:
                        format: cidr
                        maxLength: 49
                        type: string
                      interface:
                        type: string
                      matchOperator:
                        enum:
                        - Equal
                        - NotEqual
                        - In
                        - NotIn
                        type: string
                      peerType:
                        enum:
                        - eBGP
                        - iBGP
                        type: string
                      prefixLength:
                        properties:
                          max:
                            maximum: 128
                            minimum: 0
                            type: integer
                          min:
                            maximum: 128
                            minimum: 0
                            type: integer
                        type: object
                      source:
                        enum:
                        - RemotePeers
                        type: string
                    required:
                    - action
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - message: cidr and matchOperator need each other
                      rule: has(self.cidr) == has(self.matchOperator)
                  maxItems: 4096
                  type: array
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bgppeers.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: BGPPeer, plural: bgppeers, singular: bgppeer}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Peer, type: string, jsonPath: .spec.peerIP}
        - {name: AS, type: integer, jsonPath: .spec.asNumber}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                asNumber:
                  maximum: 4294967295
                  minimum: 0
                  type: integer
                filters:
                  items:
                    type: string
                  type: array
                keepOriginalNextHop:
                  type: boolean
                keepaliveTime:
                  pattern: ^(0|([0-9]+(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                  type: string
                localASNumber:
                  maximum: 4294967295
                  minimum: 0
                  type: integer
                maxRestartTime:
                  pattern: ^(0|([0-9]+(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                  type: string
                nextHopMode:
                  enum:
                  - Auto
                  - Self
                  - Keep
                  type: string
                node:
                  type: string
                nodeSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                numAllowedLocalASNumbers:
                  minimum: 0
                  type: integer
                password:
                  properties:
                    secretKeyRef:
                      properties:
                        key:
                          type: string
                        name:
                          type: string
                        optional:
                          type: boolean
                      required:
                      - key
                      type: object
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                peerIP:
                  description: An address, with or without a port.
                  type: string
                peerSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                reachableBy:
                  type: string
                reversePeering:
                  enum:
                  - Auto
                  - Manual
                  type: string
                sourceAddress:
                  enum:
                  - UseNodeIP
                  - None
                  type: string
                ttlSecurity:
                  maximum: 255
                  minimum: 0
                  type: integer
              type: object
              x-kubernetes-preserve-unknown-fields: true
              x-kubernetes-validations:
              - message: node and nodeSelector exclude each other
                rule: '!has(self.node) || self.node == '''' || !has(self.nodeSelector) || self.nodeSelector
                  == '''''
              - message: peerIP and peerSelector exclude each other
                rule: '!has(self.peerIP) || self.peerIP == '''' || !has(self.peerSelector) || self.peerSelector
                  == '''''
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: blockaffinities.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: BlockAffinity, plural: blockaffinities, singular: blockaffinity}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: CIDR, type: string, jsonPath: .spec.cidr}
        - {name: State, type: string, jsonPath: .spec.state}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                cidr:
                  format: cidr
                  maxLength: 49
                  type: string
                deleted:
                  enum:
                  - ""
                  - "true"
                  - "false"
                  type: string
                node:
                  type: string
                state:
                  enum:
                  - ""
                  - pending
                  - confirmed
                  - pendingDeletion
                  type: string
                type:
                  type: string
              required:
              - cidr
              - node
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: caliconodestatuses.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: CalicoNodeStatus, plural: caliconodestatuses, singular: caliconodestatus}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                classes:
                  items:
                    type: string
                  type: array
                node:
                  type: string
                updatePeriodSeconds:
                  minimum: 0
                  type: integer
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterinformations.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: ClusterInformation, plural: clusterinformations, singular: clusterinformation}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                calicoVersion:
                  type: string
                clusterGUID:
                  type: string
                clusterType:
                  type: string
                datastoreReady:
                  type: boolean
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: felixconfigurations.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: FelixConfiguration, plural: felixconfigurations, singular: felixconfiguration}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                bpfEnabled:
                  type: boolean
                externalNodesList:
                  items:
                    anyOf:
                    - format: cidr
                    - format: ipv4
                    - format: ipv6
                    type: string
                  type: array
                failsafeInboundHostPorts:
                  items:
                    properties:
                      net:
                        type: string
                      port:
                        maximum: 65535
                        minimum: 0
                        type: integer
                      protocol:
                        type: string
                    required:
                    - port
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                failsafeOutboundHostPorts:
                  items:
                    properties:
                      net:
                        type: string
                      port:
                        maximum: 65535
                        minimum: 0
                        type: integer
                      protocol:
                        type: string
                    required:
                    - port
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                ipipMTU:
                  maximum: 65535
                  minimum: 0
                  type: integer
                nodeSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                vxlanMTU:
                  maximum: 65535
                  minimum: 0
                  type: integer
                vxlanMTUV6:
                  maximum: 65535
                  minimum: 0
                  type: integer
                vxlanPort:
                  maximum: 65535
                  minimum: 1
                  type: integer
                vxlanVNI:
                  maximum: 16777215
                  minimum: 0
                  type: integer
                wireguardEnabled:
                  type: boolean
                wireguardEnabledV6:
                  type: boolean
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: globalnetworkpolicies.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: GlobalNetworkPolicy, plural: globalnetworkpolicies, singular: globalnetworkpolicy}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tier, type: string, jsonPath: .spec.tier}
        - {name: Order, type: number, jsonPath: .spec.order}
        - {name: Selector, type: string, jsonPath: .spec.selector}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                applyOnForward:
                  type: boolean
                doNotTrack:
                  type: boolean
                egress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                ingress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                namespaceSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                order:
                  description: Within a tier, the lowest comes first. A policy with none comes last.
                  type: number
                performanceHints:
                  items:
                    type: string
                  type: array
                preDNAT:
                  type: boolean
                selector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                serviceAccountSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                tier:
                  default: default
                  type: string
                types:
                  items:
                    enum:
                    - Ingress
                    - Egress
                    type: string
                  maxItems: 2
                  type: array
              type: object
              x-kubernetes-validations:
              - message: preDNAT and doNotTrack exclude each other
                rule: '!(has(self.preDNAT) && self.preDNAT && has(self.doNotTrack) && self.doNotTrack)'
              - message: preDNAT and doNotTrack need applyOnForward
                rule: has(self.applyOnForward) && self.applyOnForward || !(has(self.preDNAT) &&
                  self.preDNAT || has(self.doNotTrack) && self.doNotTrack)
              - message: a preDNAT policy is for ingress only
                rule: '!(has(self.preDNAT) && self.preDNAT) || (!has(self.egress) || size(self.egress)
                  == 0) && !(has(self.types) && ''Egress'' in self.types)'
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: globalnetworksets.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: GlobalNetworkSet, plural: globalnetworksets, singular: globalnetworkset}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                nets:
                  items:
                    anyOf:
                    - format: cidr
                    - format: ipv4
                    - format: ipv6
                    type: string
                  type: array
              type: object
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hostendpoints.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: HostEndpoint, plural: hostendpoints, singular: hostendpoint}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: Interface, type: string, jsonPath: .spec.interfaceName}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              anyOf:
              - required:
                - interfaceName
              - required:
                - expectedIPs
              properties:
                expectedIPs:
                  items:
                    anyOf:
                    - format: ipv4
                    - format: ipv6
                    type: string
                  type: array
                interfaceName:
                  description: A link's name, or * for all.
                  maxLength: 15
                  type: string
                node:
                  type: string
                ports:
                  items:
                    properties:
                      name:
                        type: string
                      port:
                        maximum: 65535
                        minimum: 1
                        type: integer
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                    required:
                    - name
                    - port
                    - protocol
                    type: object
                  type: array
                profiles:
                  items:
                    type: string
                  type: array
              required:
              - node
              type: object
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipamblocks.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: IPAMBlock, plural: ipamblocks, singular: ipamblock}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: CIDR, type: string, jsonPath: .spec.cidr}
        - {name: Affinity, type: string, jsonPath: .spec.affinity}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                affinity:
                  type: string
                allocations:
                  description: For each address, an index into attributes, or null if it is free.
                  items:
                    minimum: 0
                    nullable: true
                    type: integer
                  nullable: true
                  type: array
                attributes:
                  items:
                    properties:
                      handle_id:
                        type: string
                      secondary:
                        additionalProperties:
                          type: string
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  nullable: true
                  type: array
                cidr:
                  format: cidr
                  maxLength: 49
                  type: string
                deleted:
                  type: boolean
                sequenceNumber:
                  default: 0
                  format: int64
                  type: integer
                sequenceNumberForAllocation:
                  additionalProperties:
                    format: int64
                    type: integer
                  type: object
                strictAffinity:
                  type: boolean
                unallocated:
                  items:
                    minimum: 0
                    type: integer
                  nullable: true
                  type: array
              required:
              - cidr
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipamconfigs.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: IPAMConfig, plural: ipamconfigs, singular: ipamconfig}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                autoAllocateBlocks:
                  type: boolean
                ipCooldownSeconds:
                  minimum: 0
                  type: integer
                maxBlocksPerHost:
                  minimum: 0
                  type: integer
                strictAffinity:
                  description: Forbids a node to borrow addresses from another's blocks.
                  type: boolean
              required:
              - autoAllocateBlocks
              - strictAffinity
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipamhandles.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: IPAMHandle, plural: ipamhandles, singular: ipamhandle}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                block:
                  additionalProperties:
                    type: integer
                  nullable: true
                  type: object
                deleted:
                  type: boolean
                handleID:
                  type: string
              required:
              - handleID
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ippools.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: IPPool, plural: ippools, singular: ippool}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: CIDR, type: string, jsonPath: .spec.cidr}
        - {name: IPIP, type: string, jsonPath: .spec.ipipMode}
        - {name: VXLAN, type: string, jsonPath: .spec.vxlanMode}
        - {name: NAT, type: boolean, jsonPath: .spec.natOutgoing}
        - {name: Disabled, type: boolean, jsonPath: .spec.disabled}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                allowedUses:
                  items:
                    enum:
                    - Workload
                    - Tunnel
                    - LoadBalancer
                    type: string
                  maxItems: 10
                  type: array
                assignmentMode:
                  default: Automatic
                  enum:
                  - Automatic
                  - Manual
                  type: string
                blockSize:
                  description: The prefix length of the blocks that nodes claim. The default is
                    26, or 122 for IPv6.
                  type: integer
                  x-kubernetes-validations:
                  - message: it cannot change; add another pool, and disable this one
                    rule: self == oldSelf
                cidr:
                  format: cidr
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: it cannot change; add another pool, and disable this one
                    rule: self == oldSelf
                disableBGPExport:
                  type: boolean
                disabled:
                  description: Gives out no more addresses. Those in use are still routed.
                  type: boolean
                ipipMode:
                  enum:
                  - ""
                  - Never
                  - Always
                  - CrossSubnet
                  type: string
                namespaceSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                natOutgoing:
                  description: Masquerades the pool's traffic that leaves all pools.
                  type: boolean
                nodeSelector:
                  default: all()
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                vxlanMode:
                  enum:
                  - ""
                  - Never
                  - Always
                  - CrossSubnet
                  type: string
              required:
              - cidr
              type: object
              x-kubernetes-validations:
              - message: a pool has IPIP or VXLAN, not both
                rule: '!has(self.ipipMode) || self.ipipMode in ['''', ''Never''] || !has(self.vxlanMode)
                  || self.vxlanMode in ['''', ''Never'']'
              - message: IPIP carries only IPv4; use vxlanMode
                rule: '!has(self.ipipMode) || self.ipipMode in ['''', ''Never''] || !self.cidr.contains('':'')'
              - message: blockSize is from 20 to 32, or from 116 to 128 for IPv6
                rule: '!has(self.blockSize) || self.blockSize == 0 || (self.cidr.contains('':'')
                  ? self.blockSize >= 116 && self.blockSize <= 128 : self.blockSize >= 20 && self.blockSize
                  <= 32)'
              - message: the pool is smaller than one block; raise blockSize
                rule: 'has(self.disabled) && self.disabled || !self.cidr.contains(''/'') || int(self.cidr.split(''/'')[1])
                  <= (has(self.blockSize) && self.blockSize > 0 ? self.blockSize : self.cidr.contains('':'')
                  ? 122 : 26)'
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipreservations.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: IPReservation, plural: ipreservations, singular: ipreservation}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                reservedCIDRs:
                  items:
                    anyOf:
                    - format: cidr
                    - format: ipv4
                    - format: ipv6
                    type: string
                  type: array
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kubecontrollersconfigurations.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: KubeControllersConfiguration, plural: kubecontrollersconfigurations, singular: kubecontrollersconfiguration}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: networkpolicies.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Namespaced
  names: {kind: NetworkPolicy, plural: networkpolicies, singular: networkpolicy}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tier, type: string, jsonPath: .spec.tier}
        - {name: Order, type: number, jsonPath: .spec.order}
        - {name: Selector, type: string, jsonPath: .spec.selector}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                egress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                ingress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                order:
                  description: Within a tier, the lowest comes first. A policy with none comes last.
                  type: number
                performanceHints:
                  items:
                    type: string
                  type: array
                selector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                serviceAccountSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                tier:
                  default: default
                  type: string
                types:
                  items:
                    enum:
                    - Ingress
                    - Egress
                    type: string
                  maxItems: 2
                  type: array
              type: object
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: networksets.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Namespaced
  names: {kind: NetworkSet, plural: networksets, singular: networkset}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                nets:
                  items:
                    anyOf:
                    - format: cidr
                    - format: ipv4
                    - format: ipv6
                    type: string
                  type: array
              type: object
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stagedglobalnetworkpolicies.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: StagedGlobalNetworkPolicy, plural: stagedglobalnetworkpolicies, singular: stagedglobalnetworkpolicy}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tier, type: string, jsonPath: .spec.tier}
        - {name: Order, type: number, jsonPath: .spec.order}
        - {name: Selector, type: string, jsonPath: .spec.selector}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                applyOnForward:
                  type: boolean
                doNotTrack:
                  type: boolean
                egress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                ingress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                namespaceSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                order:
                  description: Within a tier, the lowest comes first. A policy with none comes last.
                  type: number
                performanceHints:
                  items:
                    type: string
                  type: array
                preDNAT:
                  type: boolean
                selector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                serviceAccountSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                stagedAction:
                  enum:
                  - Set
                  - Delete
                  - Learn
                  - Ignore
                  type: string
                tier:
                  default: default
                  type: string
                types:
                  items:
                    enum:
                    - Ingress
                    - Egress
                    type: string
                  maxItems: 2
                  type: array
              type: object
              x-kubernetes-validations:
              - message: preDNAT and doNotTrack exclude each other
                rule: '!(has(self.preDNAT) && self.preDNAT && has(self.doNotTrack) && self.doNotTrack)'
              - message: preDNAT and doNotTrack need applyOnForward
                rule: has(self.applyOnForward) && self.applyOnForward || !(has(self.preDNAT) &&
                  self.preDNAT || has(self.doNotTrack) && self.doNotTrack)
              - message: a preDNAT policy is for ingress only
                rule: '!(has(self.preDNAT) && self.preDNAT) || (!has(self.egress) || size(self.egress)
                  == 0) && !(has(self.types) && ''Egress'' in self.types)'
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stagedkubernetesnetworkpolicies.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Namespaced
  names: {kind: StagedKubernetesNetworkPolicy, plural: stagedkubernetesnetworkpolicies, singular: stagedkubernetesnetworkpolicy}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              description: The spec of a Kubernetes NetworkPolicy.
              properties:
                egress:
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                ingress:
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type: array
                podSelector:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                policyTypes:
                  items:
                    enum:
                    - Ingress
                    - Egress
                    type: string
                  maxItems: 2
                  type: array
                stagedAction:
                  enum:
                  - Set
                  - Delete
                  - Learn
                  - Ignore
                  type: string
              type: object
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stagednetworkpolicies.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Namespaced
  names: {kind: StagedNetworkPolicy, plural: stagednetworkpolicies, singular: stagednetworkpolicy}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tier, type: string, jsonPath: .spec.tier}
        - {name: Order, type: number, jsonPath: .spec.order}
        - {name: Selector, type: string, jsonPath: .spec.selector}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                egress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                ingress:
                  items:
                    properties:
                      action:
                        enum:
                        - Allow
                        - Deny
                        - Log
                        - Pass
                        type: string
                      destination:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                      http:
                        description: Only Calico's sidecar can enforce this.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      icmp:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      ipVersion:
                        enum:
                        - 4
                        - 6
                        type: integer
                      metadata:
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                      notICMP:
                        properties:
                          code:
                            maximum: 255
                            minimum: 0
                            type: integer
                          type:
                            maximum: 255
                            minimum: 0
                            type: integer
                        type: object
                      notProtocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      protocol:
                        description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to
                          255.
                        maximum: 255
                        minimum: 1
                        pattern: ^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$
                        x-kubernetes-int-or-string: true
                      source:
                        properties:
                          namespaceSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          nets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notNets:
                            items:
                              anyOf:
                              - format: cidr
                              - format: ipv4
                              - format: ipv6
                              type: string
                            type: array
                          notPorts:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          notSelector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          ports:
                            items:
                              description: A number, a range such as "8000:8080", or the name of
                                a container's port.
                              maximum: 65535
                              minimum: 0
                              pattern: ^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$
                              x-kubernetes-int-or-string: true
                            type: array
                          selector:
                            description: A selector in Calico's language, such as app == 'web' &&
                              has(tier).
                            type: string
                          serviceAccounts:
                            properties:
                              names:
                                items:
                                  type: string
                                type: array
                              selector:
                                description: A selector in Calico's language, such as app == 'web'
                                  && has(tier).
                                type: string
                            type: object
                          services:
                            properties:
                              name:
                                type: string
                              namespace:
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                    required:
                    - action
                    type: object
                  type: array
                order:
                  description: Within a tier, the lowest comes first. A policy with none comes last.
                  type: number
                performanceHints:
                  items:
                    type: string
                  type: array
                selector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                serviceAccountSelector:
                  description: A selector in Calico's language, such as app == 'web' && has(tier).
                  type: string
                stagedAction:
                  enum:
                  - Set
                  - Delete
                  - Learn
                  - Ignore
                  type: string
                tier:
                  default: default
                  type: string
                types:
                  items:
                    enum:
                    - Ingress
                    - Egress
                    type: string
                  maxItems: 2
                  type: array
              type: object
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Source: cleat/templates/crds-calico.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tiers.crd.projectcalico.org
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: Tier, plural: tiers, singular: tier}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Order, type: number, jsonPath: .spec.order}
        - {name: Default, type: string, jsonPath: .spec.defaultAction}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              properties:
                defaultAction:
                  default: Deny
                  enum:
                  - Deny
                  - Pass
                  type: string
                order:
                  description: The lowest comes first. A tier with none comes last.
                  type: number
              type: object
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
