# Calico's stored kinds. templates/crds-calico.yaml makes a CustomResourceDefinition of each.
#
# Calico's programs and Cleat's share these objects, so most kinds keep fields that they do not list. The policies, and the kinds
# that they select, list every field instead: a misspelt key there would allow more than was meant, so kubectl must refuse it.
# So do the pools, where it would leave pods with no tunnel or no masquerade.
shared:
  - &text {type: string}
  - &texts {type: array, items: *text}
  - &switch {type: boolean}
  - &textMap {type: object, additionalProperties: *text}
  - &open {type: object, x-kubernetes-preserve-unknown-fields: true}
  - &port {type: integer, minimum: 1, maximum: 65535}
  - &byte {type: integer, minimum: 0, maximum: 255}
  - &asNumber {type: integer, minimum: 0, maximum: 4294967295}
  - &duration {type: string, pattern: '^(0|([0-9]+(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$'}
  - &cidr {type: string, format: cidr, maxLength: 49}
  - &addressOrCIDR {type: string, anyOf: [{format: cidr}, {format: ipv4}, {format: ipv6}]}
  - &nets {type: array, items: *addressOrCIDR}
  - &selector {type: string, description: "A selector in Calico's language, such as app == 'web' && has(tier)."}
  - &tunnelMode {type: string, enum: ["", Never, Always, CrossSubnet]}
  - &protocol
    description: TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6, or a number from 1 to 255.
    x-kubernetes-int-or-string: true
    pattern: '^(?i)(TCP|UDP|SCTP|UDPLite|ICMP|ICMPv6|[0-9]{1,3})$'
    minimum: 1
    maximum: 255
  - &ports
    type: array
    items:
      description: A number, a range such as "8000:8080", or the name of a container's port.
      x-kubernetes-int-or-string: true
      pattern: '^([0-9]{1,5}:[0-9]{1,5}|[A-Za-z0-9_.-]{1,128})$'
      minimum: 0
      maximum: 65535
  - &icmp {type: object, properties: {type: *byte, code: *byte}}
  - &peer
    type: object
    properties:
      nets: *nets
      notNets: *nets
      selector: *selector
      notSelector: *selector
      namespaceSelector: *selector
      ports: *ports
      notPorts: *ports
      serviceAccounts: {type: object, properties: {names: *texts, selector: *selector}}
      services: {type: object, required: [name], properties: {name: *text, namespace: *text}}
  - &rules
    type: array
    items:
      type: object
      required: [action]
      properties:
        action: {type: string, enum: [Allow, Deny, Log, Pass]}
        ipVersion: {type: integer, enum: [4, 6]}
        protocol: *protocol
        notProtocol: *protocol
        icmp: *icmp
        notICMP: *icmp
        source: *peer
        destination: *peer
        http: {<<: *open, description: Only Calico's sidecar can enforce this.}
        metadata: {type: object, properties: {annotations: *textMap}}
  - &directions {type: array, maxItems: 2, items: {type: string, enum: [Ingress, Egress]}}
  - &policy
    tier: {type: string, default: default}
    order: {type: number, description: "Within a tier, the lowest comes first. A policy with none comes last."}
    selector: *selector
    serviceAccountSelector: *selector
    types: *directions
    ingress: *rules
    egress: *rules
    performanceHints: *texts
  - &globalPolicy
    <<: *policy
    namespaceSelector: *selector
    applyOnForward: *switch
    doNotTrack: *switch
    preDNAT: *switch
  - &globalPolicyRules
    - rule: "!(has(self.preDNAT) && self.preDNAT && has(self.doNotTrack) && self.doNotTrack)"
      message: preDNAT and doNotTrack exclude each other
    - rule: "has(self.applyOnForward) && self.applyOnForward || !(has(self.preDNAT) && self.preDNAT || has(self.doNotTrack) && self.doNotTrack)"
      message: preDNAT and doNotTrack need applyOnForward
    - rule: "!(has(self.preDNAT) && self.preDNAT) || (!has(self.egress) || size(self.egress) == 0) && !(has(self.types) && 'Egress' in self.types)"
      message: a preDNAT policy is for ingress only
  - &stagedAction {type: string, enum: [Set, Delete, Learn, Ignore]}
  - &policyColumns
    - {name: Tier, type: string, jsonPath: .spec.tier}
    - {name: Order, type: number, jsonPath: .spec.order}
    - {name: Selector, type: string, jsonPath: .spec.selector}
  - &password
    <<: *open
    properties:
      secretKeyRef: {type: object, required: [key], properties: {name: *text, key: *text, optional: *switch}}
  - &serviceRanges {type: array, items: {<<: *open, properties: {cidr: *addressOrCIDR}}}
  - &prefixLength {type: integer, minimum: 0, maximum: 128}
  - &filterRules
    type: array
    items:
      <<: *open
      required: [action]
      properties:
        action: {type: string, enum: [Accept, Reject]}
        cidr: *cidr
        matchOperator: {type: string, enum: [Equal, NotEqual, In, NotIn]}
        prefixLength: {type: object, properties: {min: *prefixLength, max: *prefixLength}}
        source: {type: string, enum: [RemotePeers]}
        interface: *text
        peerType: {type: string, enum: [eBGP, iBGP]}
      x-kubernetes-validations:
        - {rule: has(self.cidr) == has(self.matchOperator), message: cidr and matchOperator need each other}
      maxProperties: 32
    maxItems: 4096
  - &failsafePorts
    type: array
    items: {<<: *open, required: [port], properties: {port: {<<: *port, minimum: 0}, protocol: *text, net: *text}}
  - &mtu {type: integer, minimum: 0, maximum: 65535}

kinds:
  ippools:
    kind: IPPool
    status: true
    columns:
      - {name: CIDR, type: string, jsonPath: .spec.cidr}
      - {name: IPIP, type: string, jsonPath: .spec.ipipMode}
      - {name: VXLAN, type: string, jsonPath: .spec.vxlanMode}
      - {name: NAT, type: boolean, jsonPath: .spec.natOutgoing}
      - {name: Disabled, type: boolean, jsonPath: .spec.disabled}
    spec:
      type: object
      required: [cidr]
      properties:
        cidr:
          <<: *cidr
          x-kubernetes-validations: [{rule: self == oldSelf, message: "it cannot change; add another pool, and disable this one"}]
        blockSize:
          description: The prefix length of the blocks that nodes claim. The default is 26, or 122 for IPv6.
          type: integer
          x-kubernetes-validations: [{rule: self == oldSelf, message: "it cannot change; add another pool, and disable this one"}]
        ipipMode: *tunnelMode
        vxlanMode: *tunnelMode
        natOutgoing: {type: boolean, description: Masquerades the pool's traffic that leaves all pools.}
        disabled: {type: boolean, description: Gives out no more addresses. Those in use are still routed.}
        disableBGPExport: *switch
        nodeSelector: {<<: *selector, default: all()}
        namespaceSelector: *selector
        allowedUses: {type: array, maxItems: 10, items: {type: string, enum: [Workload, Tunnel, LoadBalancer]}}
        assignmentMode: {type: string, enum: [Automatic, Manual], default: Automatic}
      x-kubernetes-validations:
        - rule: "!has(self.ipipMode) || self.ipipMode in ['', 'Never'] || !has(self.vxlanMode) || self.vxlanMode in ['', 'Never']"
          message: a pool has IPIP or VXLAN, not both
        - rule: "!has(self.ipipMode) || self.ipipMode in ['', 'Never'] || !self.cidr.contains(':')"
          message: IPIP carries only IPv4; use vxlanMode
        - rule: >-
            !has(self.blockSize) || self.blockSize == 0 ||
            (self.cidr.contains(':') ? self.blockSize >= 116 && self.blockSize <= 128 : self.blockSize >= 20 && self.blockSize <= 32)
          message: blockSize is from 20 to 32, or from 116 to 128 for IPv6
        - rule: >-
            has(self.disabled) && self.disabled || !self.cidr.contains('/') ||
            int(self.cidr.split('/')[1]) <= (has(self.blockSize) && self.blockSize > 0 ? self.blockSize : self.cidr.contains(':') ? 122 : 26)
          message: the pool is smaller than one block; raise blockSize

  ipamblocks:
    kind: IPAMBlock
    columns: [{name: CIDR, type: string, jsonPath: .spec.cidr}, {name: Affinity, type: string, jsonPath: .spec.affinity}]
    spec:
      <<: *open
      required: [cidr]
      properties:
        cidr: *cidr
        affinity: *text
        allocations:
          description: For each address, an index into attributes, or null if it is free.
          type: array
          nullable: true
          items: {type: integer, minimum: 0, nullable: true}
        unallocated: {type: array, nullable: true, items: {type: integer, minimum: 0}}
        attributes: {type: array, nullable: true, items: {<<: *open, properties: {handle_id: *text, secondary: *textMap}}}
        sequenceNumber: {type: integer, format: int64, default: 0}
        sequenceNumberForAllocation: {type: object, additionalProperties: {type: integer, format: int64}}
        strictAffinity: *switch
        deleted: *switch

  blockaffinities:
    kind: BlockAffinity
    columns:
      - {name: Node, type: string, jsonPath: .spec.node}
      - {name: CIDR, type: string, jsonPath: .spec.cidr}
      - {name: State, type: string, jsonPath: .spec.state}
    spec:
      <<: *open
      required: [cidr, node]
      properties:
        cidr: *cidr
        node: *text
        type: *text
        state: {type: string, enum: ["", pending, confirmed, pendingDeletion]}
        deleted: {type: string, enum: ["", "true", "false"]}

  ipamhandles:
    kind: IPAMHandle
    spec:
      <<: *open
      required: [handleID]
      properties:
        handleID: *text
        block: {type: object, nullable: true, additionalProperties: {type: integer}}
        deleted: *switch

  ipamconfigs:
    kind: IPAMConfig
    spec:
      <<: *open
      required: [autoAllocateBlocks, strictAffinity]
      properties:
        autoAllocateBlocks: *switch
        strictAffinity: {type: boolean, description: Forbids a node to borrow addresses from another's blocks.}
        maxBlocksPerHost: {type: integer, minimum: 0}
        ipCooldownSeconds: {type: integer, minimum: 0}

  ipreservations:
    kind: IPReservation
    spec: {<<: *open, properties: {reservedCIDRs: *nets}}

  bgpconfigurations:
    kind: BGPConfiguration
    spec:
      <<: *open
      properties:
        asNumber: *asNumber
        nodeToNodeMeshEnabled: *switch
        nodeMeshPassword: *password
        nodeMeshMaxRestartTime: *duration
        listenPort: *port
        bindMode: {type: string, enum: [None, NodeIP]}
        serviceClusterIPs: *serviceRanges
        serviceExternalIPs: *serviceRanges
        serviceLoadBalancerIPs: *serviceRanges
        communities:
          type: array
          items: {<<: *open, properties: {name: *text, value: {type: string, pattern: "^[0-9]+:[0-9]+(:[0-9]+)?$"}}}
        prefixAdvertisements: {type: array, items: {<<: *open, properties: {cidr: *addressOrCIDR, communities: *texts}}}

  bgppeers:
    kind: BGPPeer
    columns: [{name: Peer, type: string, jsonPath: .spec.peerIP}, {name: AS, type: integer, jsonPath: .spec.asNumber}]
    spec:
      <<: *open
      properties:
        node: *text
        nodeSelector: *selector
        peerIP: {type: string, description: "An address, with or without a port."}
        peerSelector: *selector
        asNumber: *asNumber
        localASNumber: *asNumber
        password: *password
        sourceAddress: {type: string, enum: [UseNodeIP, None]}
        nextHopMode: {type: string, enum: [Auto, Self, Keep]}
        keepOriginalNextHop: *switch
        reversePeering: {type: string, enum: [Auto, Manual]}
        maxRestartTime: *duration
        keepaliveTime: *duration
        numAllowedLocalASNumbers: {type: integer, minimum: 0}
        ttlSecurity: *byte
        reachableBy: *text
        filters: *texts
      x-kubernetes-validations:
        - rule: "!has(self.node) || self.node == '' || !has(self.nodeSelector) || self.nodeSelector == ''"
          message: node and nodeSelector exclude each other
        - rule: "!has(self.peerIP) || self.peerIP == '' || !has(self.peerSelector) || self.peerSelector == ''"
          message: peerIP and peerSelector exclude each other

  bgpfilters:
    kind: BGPFilter
    spec: {<<: *open, properties: {importV4: *filterRules, exportV4: *filterRules, importV6: *filterRules, exportV6: *filterRules}}

  tiers:
    kind: Tier
    status: true
    columns: [{name: Order, type: number, jsonPath: .spec.order}, {name: Default, type: string, jsonPath: .spec.defaultAction}]
    spec:
      type: object
      properties:
        order: {type: number, description: The lowest comes first. A tier with none comes last.}
        defaultAction: {type: string, enum: [Deny, Pass], default: Deny}

  networkpolicies:
    kind: NetworkPolicy
    namespaced: true
    columns: *policyColumns
    spec: {type: object, properties: *policy}

  globalnetworkpolicies:
    kind: GlobalNetworkPolicy
    columns: *policyColumns
    spec: {type: object, properties: *globalPolicy, x-kubernetes-validations: *globalPolicyRules}

  stagednetworkpolicies:
    kind: StagedNetworkPolicy
    namespaced: true
    columns: *policyColumns
    spec: {type: object, properties: {<<: *policy, stagedAction: *stagedAction}}

  stagedglobalnetworkpolicies:
    kind: StagedGlobalNetworkPolicy
    columns: *policyColumns
    spec: {type: object, properties: {<<: *globalPolicy, stagedAction: *stagedAction}, x-kubernetes-validations: *globalPolicyRules}

  stagedkubernetesnetworkpolicies:
    kind: StagedKubernetesNetworkPolicy
    namespaced: true
    spec:
      description: The spec of a Kubernetes NetworkPolicy.
      type: object
      properties:
        stagedAction: *stagedAction
        podSelector: *open
        policyTypes: *directions
        ingress: {type: array, items: *open}
        egress: {type: array, items: *open}

  networksets:
    kind: NetworkSet
    namespaced: true
    spec: {type: object, properties: {nets: *nets}}

  globalnetworksets:
    kind: GlobalNetworkSet
    spec: {type: object, properties: {nets: *nets}}

  hostendpoints:
    kind: HostEndpoint
    columns: [{name: Node, type: string, jsonPath: .spec.node}, {name: Interface, type: string, jsonPath: .spec.interfaceName}]
    spec:
      type: object
      required: [node]
      anyOf: [{required: [interfaceName]}, {required: [expectedIPs]}]
      properties:
        node: *text
        interfaceName: {type: string, maxLength: 15, description: "A link's name, or * for all."}
        expectedIPs: {type: array, items: {type: string, anyOf: [{format: ipv4}, {format: ipv6}]}}
        profiles: *texts
        ports:
          type: array
          items: {type: object, required: [name, port, protocol], properties: {name: *text, port: *port, protocol: *protocol}}

  felixconfigurations:
    kind: FelixConfiguration
    spec:
      <<: *open
      properties:
        nodeSelector: *selector
        bpfEnabled: *switch
        wireguardEnabled: *switch
        wireguardEnabledV6: *switch
        vxlanVNI: {type: integer, minimum: 0, maximum: 16777215}
        vxlanPort: *port
        vxlanMTU: *mtu
        vxlanMTUV6: *mtu
        ipipMTU: *mtu
        externalNodesList: *nets
        failsafeInboundHostPorts: *failsafePorts
        failsafeOutboundHostPorts: *failsafePorts

  # Only Calico's programs use the rest. They are here so that a node can be handed over.
  clusterinformations:
    kind: ClusterInformation
    spec: {<<: *open, properties: {clusterGUID: *text, clusterType: *text, calicoVersion: *text, datastoreReady: *switch}}

  kubecontrollersconfigurations:
    kind: KubeControllersConfiguration
    status: true
    spec: *open

  caliconodestatuses:
    kind: CalicoNodeStatus
    status: true
    spec: {<<: *open, properties: {node: *text, classes: *texts, updatePeriodSeconds: {type: integer, minimum: 0}}}
