# For k3s while it runs its built-in Flannel: Cleat replaces the plugins that k3s bundles, reaps and heals.
# Check the directories against the "cni" section of /var/lib/rancher/k3s/agent/etc/containerd/config.toml.
#
# With --flannel-backend=none, k3s uses the standard directories, and the chart's defaults run the overlay.
mode: plugins
paths:
  cniBinDir: /var/lib/rancher/k3s/data/cni
  cniConfDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  # k3s keeps the standard one, unless it is given --kubelet-arg=root-dir.
  kubeletDir: /var/lib/kubelet
  criSocket: /run/k3s/containerd/containerd.sock
