package overlay

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/etcd"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/ledger"
)

// options are the feature's flags. Most are flanneld's.
type options struct {
	netConf string

	etcd          etcd.Options
	endpoints     string
	marginMinutes int

	subnetFile            string
	blackhole, masquerade bool
}

func (o *options) declare(flags *agent.Flags) {
	o.declareStore(flags)
	flags.StringVar(&o.subnetFile, "subnet-file", subnetenv.DefaultPath, "the `file` that tells the flannel plugin the node's subnet")
	flags.BoolVar(&o.masquerade, "ip-masq", false, "masquerade pods' traffic that leaves the network")
	flags.BoolVar(&o.blackhole, "ip-blackhole-route", false, "drop packets for this node's addresses that no pod has")
}

func (o *options) declareStore(flags *agent.Flags) {
	flags.StringVar(&o.netConf, "net-config-path", "/etc/kube-flannel/net-conf.json", "the network's configuration `file`, with Kubernetes")

	flags.StringVar(&o.endpoints, "etcd-endpoints", "http://127.0.0.1:4001,http://127.0.0.1:2379", "etcd's `URLs`, with commas")
	flags.StringVar(&o.etcd.Prefix, "etcd-prefix", "/coreos.com/network", "the `prefix` of the keys")
	flags.StringVar(&o.etcd.KeyFile, "etcd-keyfile", "", "the `file` of the client's key")
	flags.StringVar(&o.etcd.CertFile, "etcd-certfile", "", "the `file` of the client's certificate")
	flags.StringVar(&o.etcd.CAFile, "etcd-cafile", "", "the `file` of the authority that signed etcd's certificate")
	flags.StringVar(&o.etcd.Username, "etcd-username", "", "etcd's `user`")
	flags.StringVar(&o.etcd.Password, "etcd-password", "", "the user's `password`; FLANNELD_ETCD_PASSWORD keeps it out of ps")
	flags.IntVar(&o.marginMinutes, "subnet-lease-renew-margin", 60, "renew the subnet's lease at least this many `minutes` before its end")
	flags.DurationVar(&o.etcd.Duration, "subnet-lease-duration", 24*time.Hour, "how long etcd keeps the subnet of a node that has gone")
}

// check refuses bad values, and completes the options for etcd.
func (o *options) check(shared *agent.Options) error {
	o.etcd.Endpoints, o.etcd.Margin = agent.SplitList(o.endpoints), time.Duration(o.marginMinutes)*time.Minute
	if err := cmp.Or(
		agent.Within("--subnet-lease-renew-margin", o.marginMinutes, 1, 1439),
		agent.Within("--subnet-lease-duration", o.etcd.Duration, 2*time.Second, 365*24*time.Hour),
	); err != nil {
		return err
	}
	switch {
	case len(shared.Network.Exempt) > 0 && !o.masquerade && !shared.Calico:
		return cluster.Errorf("--masquerade-exempt", "it needs --ip-masq")
	case shared.Calico && o.masquerade:
		return cluster.Errorf("--ip-masq", "with --calico, each IPPool's natOutgoing says what is masqueraded; leave it out")
	case shared.Standalone && (o.masquerade || shared.Network.WriteConflist):
		return cluster.Errorf("--standalone", "it joins no cluster, so --ip-masq and --write-conflist have nothing to work on; leave them out")
	}
	return nil
}

// identity returns what tells this overlay from the host's others.
func (o *options) identity(shared *agent.Options) (overlay ledger.Overlay) {
	overlay.SubnetFile, _ = filepath.Abs(o.subnetFile)
	overlay.Store = "etcd " + strings.Join(slices.Sorted(slices.Values(o.etcd.Endpoints)), ",") + " " + o.etcd.Prefix
	if shared.Kubernetes {
		overlay.Store = strings.Join([]string{"kubernetes", shared.Access.Server, shared.Access.Kubeconfig, shared.AnnotationPrefix}, " ")
	}
	return overlay
}
