package agent

import (
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni/conflist"
)

// Options are the flags that the runner or several features need. A flag that only one feature reads belongs to that feature.
type Options struct {
	Standalone, Uninstall bool

	HostRoot, BinDir, ConfDir string
	CRISockets                []string

	// Kubernetes says that the cluster's shared state is in Kubernetes, not in etcd.
	Kubernetes bool
	// Calico says that the pod network is the one that Calico's objects describe. It implies Kubernetes.
	Calico bool
	// BGPSecretNamespace has the Secrets that BGPPeers name.
	BGPSecretNamespace string
	Access             kube.Access
	AnnotationPrefix   string

	Network NetworkOptions

	version    bool
	verbosity  int
	healthIP   string
	healthPort uint
}

func (o *Options) declare(flags *Flags) {
	o.Network.declare(flags)
	flags.BoolVar(&o.Standalone, "standalone", false, "join no cluster; only reap and heal")
	flags.BoolVar(&o.Uninstall, "uninstall", false, "remove all of Cleat's from this host, and then idle")

	flags.StringVar(&o.HostRoot, "host-root", "",
		"in a container, the `directory` of the host's root; all paths but --net-config-path and --multus-config are then the host's")
	flags.StringVar(&o.BinDir, "cni-bin-dir", "/opt/cni/bin", "the runtime's plugin `directory`")
	flags.StringVar(&o.ConfDir, "cni-conf-dir", "/etc/cni/net.d", "the runtime's `directory` of networks")
	flags.Func("cri-socket", "a runtime's CRI `socket`; may repeat (default: those of containerd, k3s, CRI-O and cri-dockerd)",
		func(path string) error {
			o.CRISockets = append(o.CRISockets, strings.TrimPrefix(path, "unix://"))
			return nil
		})

	flags.BoolVar(&o.Kubernetes, "kube-subnet-mgr", false, "keep the shared state in Kubernetes, not in etcd")
	flags.BoolVar(&o.Calico, "calico", false, "take calico-node's place, with Calico's pools, BGP and policies in Kubernetes")
	flags.StringVar(&o.BGPSecretNamespace, "bgp-secret-namespace", "kube-system", "the `namespace` of the Secrets with BGP passwords")
	flags.StringVar(&o.Access.Server, "kube-api-url", "", "the API server's `URL`")
	flags.StringVar(&o.Access.Kubeconfig, "kubeconfig-file", "", "a kubeconfig `file`, in place of the pod's service account")
	flags.StringVar(&o.AnnotationPrefix, "kube-annotation-prefix", "flannel.alpha.coreos.com", "the `prefix` of the nodes' annotations")

	flags.StringVar(&o.healthIP, "healthz-ip", "0.0.0.0", "the `address` of /healthz, /readyz and /metrics")
	flags.UintVar(&o.healthPort, "healthz-port", 0, "their `port`; with none they are off")
	flags.BoolVar(&o.version, "version", false, "print the version")
	flags.IntVar(&o.verbosity, "v", 0, "from `level` 1 on, log each round of work")
	flags.String("vmodule", "", "accepted for flanneld's sake, and ignored")
	flags.String("log_backtrace_at", "", "accepted for flanneld's sake, and ignored")

	flags.Check(func() error {
		if o.Calico && o.Standalone {
			return cluster.Errorf("--calico", "it joins a cluster, and --standalone joins none; leave one out")
		}
		o.Kubernetes = o.Kubernetes || o.Calico
		if o.healthIP != "" && o.healthIP != "localhost" && net.ParseIP(o.healthIP) == nil {
			return cluster.Errorf("--healthz-ip", "%.80q is not an IP address", o.healthIP)
		}
		return Within("--healthz-port", o.healthPort, 0, 65535)
	})
}

// JoinsCluster reports whether the agent makes this host a node of a pod network.
func (o *Options) JoinsCluster() bool { return !o.Standalone && !o.Uninstall }

// JoinsCalico reports whether it does, and that network is Calico's.
func (o *Options) JoinsCalico() bool { return o.JoinsCluster() && o.Calico }

// JoinsKubernetes reports whether it does, and that network's state is in Kubernetes.
func (o *Options) JoinsKubernetes() bool { return o.JoinsCluster() && o.Kubernetes }

// ServesMetrics reports whether the agent has a port for /metrics.
func (o *Options) ServesMetrics() bool { return o.healthPort != 0 }

// Runtime finds out which container runtime the host has now.
func (o *Options) Runtime() conflist.Runtime {
	return conflist.FindRuntime(o.ConfDir, o.BinDir, o.CRISockets)
}

// EnterHost changes the process's root to --host-root, and keeps the pod's service account readable.
// The runner calls it before Setup, so only a command has to.
func (o *Options) EnterHost() error {
	if host := os.Getenv("KUBERNETES_SERVICE_HOST"); host != "" {
		o.Access.Service = net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT"))
	}
	// The descriptor is never closed, because the kubelet keeps replacing the token in this directory.
	if account, err := unix.Open(kube.AccountDir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		o.Access.Account = fmt.Sprintf("/proc/self/fd/%d", account)
	}
	if o.HostRoot == "" {
		return nil
	}
	if err := program.EnterHost(o.HostRoot); err != nil {
		return cluster.Errorf("--host-root", "%w", err)
	}
	return nil
}
