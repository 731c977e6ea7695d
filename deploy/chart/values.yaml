# overlay: networks a new cluster.
# flannel: takes Flannel's place, with its configuration, bridge, leases and running pods.
# calico: takes Calico's place, with its pools, BGP, policies and running pods.
# plugins: leaves the cluster's network alone. Replaces the standard plugins, reaps and heals.
mode: overlay

# Turns the DaemonSet into the uninstaller. A pod is ready once its node is clean.
uninstall: false
# With uninstall, in the flannel, calico and plugins modes: running pods keep their network.
handover: false

image:
  # `make image` writes this name. No registry serves it: load the archive on each node, or push it to yours.
  repository: cleat.invalid/cleat
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Flannel's net-conf.json. With no Network or IPv6Network, the agent follows the nodes' podCIDRs.
netConf:
  Backend:
    Type: vxlan
# A ConfigMap in the release's namespace whose net-conf.json replaces netConf, such as kube-flannel-cfg.
existingConfigMap: ""

# For mode calico.
calico:
  # Installs the CustomResourceDefinitions that the cluster lacks. Helm never deletes them.
  crds: false
  # The IPPool that the agents make if the cluster has none. With neither range they make none.
  pool:
    cidr: 10.244.0.0/16
    ipv6Cidr: ""
    # VXLAN, VXLANCrossSubnet, IPIP, IPIPCrossSubnet or None.
    encapsulation: VXLAN
    natOutgoing: true
    blockSize: 26
    ipv6BlockSize: 122
  # How long an address, a block or a deleted node's share stays unused before it is freed.
  reclaimSeconds: 300
  bgp:
    # The Secrets that have BGP passwords. The agent may read only these.
    secrets: []
    # Their namespace, which under Calico is calico-node's. Empty means the release's.
    secretNamespace: ""

masquerade:
  enabled: true
  # Destinations that see the pods' own addresses.
  exempt: []

# See docs/reference/policy.md.
networkPolicy:
  # auto is true in the modes overlay and calico. Flannel ignores policies, so in its place true brings any that exist to life.
  # Only false takes the rules off a node that has them.
  enabled: auto
  # Reports what would be dropped, and drops nothing.
  audit: false
  # Lets a connection run on that a change forbids.
  keepConnections: false
  # Installs the CustomResourceDefinitions of the other kinds of policy, if the cluster lacks them. Helm never deletes them.
  crds: false
  # For rules with domainNames.
  dns:
    # Addresses of DNS servers whose answers count, besides the cluster's DNS Service and NodeLocal DNSCache.
    resolvers: []
    # The least time for which an answer allows new connections. Empty is 1m.
    minTTL: ""

# The pods' connections, for `kubectl cleat flows` and `suggest`. See docs/reference/flows.md.
flows:
  # auto is true, except in mode plugins.
  enabled: auto
  # Also writes each as a line of JSON: to this file on the node, or with "-" to the agent's log.
  log: ""

# Roles for `kubectl cleat` that allow looking, and give no shell on a node. They need Kubernetes 1.30.
viewer:
  enabled: false
  # Who gets them, as in a RoleBinding: [{kind: Group, name: network-team}]
  subjects: []

# A ValidatingAdmissionPolicy that confines each agent to its own Node, its own pods and Cleat's keys.
admissionPolicy:
  # auto is true from Kubernetes 1.30.
  enabled: auto

# Several networks for a pod, in the place of Multus and Whereabouts. See docs/how-to/networks.md.
multiNetwork:
  # auto is true, except in mode flannel. With false, their plugins stay, and mode plugins needs no access to the API.
  enabled: auto
  # Installs the CustomResourceDefinitions that the cluster lacks. Helm never deletes them.
  crds: true
  # Editing a running pod's annotation adds and removes its interfaces.
  hotPlug: false
  # Multus's daemon-config.json. With any key, such as "multusConfigFile: auto", the agent writes 00-multus.conf.
  multusConfig: {}

whereabouts:
  # Where the IPPools are. After Whereabouts, this must be the namespace that it ran in.
  namespace: kube-system
  # How often to look for addresses that no node is going to return.
  reclaimSeconds: 300

# On the node.
paths:
  cniBinDir: /opt/cni/bin
  cniConfDir: /etc/cni/net.d
  kubeletDir: /var/lib/kubelet
  # Empty finds containerd's, k3s's, CRI-O's or cri-dockerd's.
  criSocket: ""

# For a cluster with no kube-proxy, where the API server's Service leads nowhere.
apiServer:
  host: ""
  port: 6443

# /healthz, /readyz and /metrics, in the node's network. To scrape from elsewhere, use 0.0.0.0 or "::".
health:
  address: 127.0.0.1
  port: 9765

# See docs/how-to/monitoring.md. The PodMonitor and the alerts need the Prometheus Operator's CustomResourceDefinitions.
monitoring:
  # Where the three objects go. Empty means the release's namespace.
  namespace: ""
  # Their labels, by which Prometheus and Grafana select them, such as "release: kube-prometheus-stack".
  labels: {}
  podMonitor:
    # This also serves health.port, with no authentication, on every address of each node.
    enabled: false
    # Empty means Prometheus's own.
    interval: ""
    metricRelabelings: []
  alerts:
    enabled: false
    # The names of alerts to leave out.
    disabled: []
    # Labels for every alert.
    labels: {}
    # Your own copy of docs/how-to/troubleshooting.md, for the alerts' links.
    runbookURL: ""
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard:
    enabled: false
    annotations: {}

# More flags for cleatd, such as --iface=eth1. The uninstaller does not get them.
extraArgs: []

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
# How many nodes upgrade at once: a number or a percentage.
maxUnavailable: 1
resources:
  requests:
    cpu: 50m
    # The agent takes about 42 MB in a small cluster, and 100 MB with 10,000 pods under NetworkPolicy and flows. See docs/reference/performance.md.
    memory: 80Mi
