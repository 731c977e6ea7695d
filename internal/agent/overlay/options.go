package overlay

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/overlay/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/etcd"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
)

// maxExempt limits --masquerade-exempt, since each network is a rule that every new connection passes.
const maxExempt = 256

// options are the feature's flags. Most are flanneld's.
type options struct {
	netConf   string
	markReady bool

	etcd          etcd.Options
	endpoints     string
	marginMinutes int

	selection     mesh.Selection
	subnetFile    string
	writeConflist bool
	blackhole     bool

	masquerade, fixedPorts, forward bool
	exempt                          []netip.Prefix
}

func (o *options) declare(flags *agent.Flags) {
	o.declareStore(flags)
	o.declareUnderlay(flags)
	flags.StringVar(&o.subnetFile, "subnet-file", subnetenv.DefaultPath, "the `file` that tells the flannel plugin the node's subnet")
	flags.BoolVar(&o.masquerade, "ip-masq", false, "masquerade pods' traffic that leaves the network")
	flags.BoolVar(&o.fixedPorts, "ip-masq-fully-random-disable", false, "keep source ports where masquerade can")
	flags.BoolVar(&o.blackhole, "ip-blackhole-route", false, "drop packets for this node's addresses that no pod has")
	flags.BoolVar(&o.forward, "iptables-forward-rules", true, "let the network through a firewall that drops forwarded traffic")
	flags.BoolVar(&o.writeConflist, "write-conflist", false, "once ready, write 10-cleat.conflist unless the node has another primary network")
	flags.Func("masquerade-exempt", "`networks` that see pods' own addresses; may repeat", func(text string) error {
		for _, word := range splitList(text) {
			network, err := netip.ParsePrefix(word)
			if err != nil || network.Addr().Is4In6() || network.Bits() == 0 {
				return fmt.Errorf("%.80q is not a network such as 192.168.0.0/16; to exempt everything, leave --ip-masq out", word)
			}
			o.exempt = append(o.exempt, network.Masked())
		}
		return nil
	})
}

func (o *options) declareStore(flags *agent.Flags) {
	flags.StringVar(&o.netConf, "net-config-path", "/etc/kube-flannel/net-conf.json", "the network's configuration `file`, with Kubernetes")
	flags.BoolVar(&o.markReady, "set-node-network-unavailable", true, "once ready, set the node's condition NetworkUnavailable to false")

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

func (o *options) declareUnderlay(flags *agent.Flags) {
	flags.Func("iface", "the link between the nodes, by `name` or address; may repeat", func(name string) error {
		if name != "" {
			o.selection.Names = append(o.selection.Names, name)
		}
		return nil
	})
	flags.Func("iface-regex", "the same, by a `pattern`; may repeat", func(text string) error {
		pattern, err := regexp.Compile(text)
		if text != "" {
			o.selection.Patterns = append(o.selection.Patterns, pattern)
		}
		return err
	})
	flags.TextVar(&o.selection.CanReach, "iface-can-reach", netip.Addr{}, "the same, by an `address` that it leads to")
	flags.TextVar(&o.selection.Public.V4, "public-ip", netip.Addr{}, "the IPv4 `address` that other nodes send to")
	flags.TextVar(&o.selection.Public.V6, "public-ipv6", netip.Addr{}, "the IPv6 `address` that other nodes send to")
}

func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
}

// check refuses bad values, and completes the options for etcd.
func (o *options) check(shared *agent.Options) error {
	o.etcd.Endpoints, o.etcd.Margin = splitList(o.endpoints), time.Duration(o.marginMinutes)*time.Minute
	if err := cmp.Or(
		agent.Within("--subnet-lease-renew-margin", o.marginMinutes, 1, 1439),
		agent.Within("--subnet-lease-duration", o.etcd.Duration, 2*time.Second, 365*24*time.Hour),
	); err != nil {
		return err
	}
	for _, family := range kernel.Families {
		addr := *o.selection.Public.Of(family)
		if addr.IsValid() && (kernel.FamilyOf(addr) != family || addr.Is4In6() || !addr.IsGlobalUnicast() || addr.Zone() != "") {
			flag := kernel.Pick(family, "--public-ip", "--public-ipv6")
			return cluster.Errorf(flag, "%s is not an %s address that another host can send to", addr, family)
		}
	}
	switch {
	case len(o.exempt) > maxExempt:
		return cluster.Errorf("--masquerade-exempt", "%d networks are more than the limit of %d; merge some", len(o.exempt), maxExempt)
	case len(o.exempt) > 0 && !o.masquerade:
		return cluster.Errorf("--masquerade-exempt", "it needs --ip-masq")
	case shared.Standalone && (o.masquerade || o.writeConflist):
		return cluster.Errorf("--standalone", "it joins no cluster, so --ip-masq and --write-conflist have nothing to work on; leave them out")
	}
	return nil
}
