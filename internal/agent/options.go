package agent

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/agent/overlay/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/etcd"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
)

// Each is a rule that every new connection passes.
const maxExempt = 256

type options struct {
	version, standalone, uninstall, handover bool
	once, preflight                          bool
	verbosity                                int
	hostRoot, binDir, confDir                string
	healthIP                                 string
	healthPort                               uint

	kubernetes       bool
	access           kube.Access
	annotationPrefix string
	netConf          string
	markReady        bool
	etcd             etcd.Options

	selection     mesh.Selection
	subnetFile    string
	writeConflist bool
	blackhole     bool

	masquerade, fixedPorts, forward bool
	exempt                          []netip.Prefix
	resync                          time.Duration

	multiNetwork, hotPlug                   bool
	multusConfig, poolNamespace, kubeletDir string
	reclaimEvery                            time.Duration

	// With neither networkPolicy nor policyOff, the node stays as it is.
	networkPolicy, policyOff, policyAudit, keepConnections bool

	criSockets []string
	criGrace   time.Duration
}

const usage = `cleatd is Cleat's node agent. It joins this host to a pod network that is kept in etcd or
Kubernetes, in flanneld's place, and reaps and heals whatever Cleat's plugins have made.

Usage:
  cleatd --kube-subnet-mgr --ip-masq [flags]
  cleatd --etcd-endpoints=URL --ip-masq [flags]
  cleatd --standalone [flags]

A flag takes one dash or two. FLANNELD_IP_MASQ=true and the like set those that are not given.

Flags:
`

// parseOptions returns flag.ErrHelp after it has printed the help.
func parseOptions(args []string, help io.Writer) (*options, error) {
	o, flags := new(options), flag.NewFlagSet("cleatd", flag.ContinueOnError)
	o.declareOwn(flags)
	endpoints, marginMinutes, resyncSeconds := o.declareFlannels(flags)
	err := parseFlags(flags, args)
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(help, usage)
		flags.SetOutput(help)
		flags.PrintDefaults()
	}
	if err != nil {
		return nil, err
	} else if err := fromEnvironment(flags); err != nil {
		return nil, err
	}
	o.etcd.Endpoints, o.etcd.Margin, o.resync = list(*endpoints), time.Duration(*marginMinutes)*time.Minute, time.Duration(*resyncSeconds)*time.Second
	return o, cmp.Or(
		within("--subnet-lease-renew-margin", *marginMinutes, 1, 1439), within("--iptables-resync", *resyncSeconds, 1, 86400),
		within("--healthz-port", o.healthPort, 0, 65535), within("--subnet-lease-duration", o.etcd.Duration, 2*time.Second, 365*24*time.Hour),
		within("--cri-grace", o.criGrace, time.Second, 24*time.Hour), within("--whereabouts-reclaim", o.reclaimEvery, time.Second, 24*time.Hour), o.validate())
}

func (o *options) declareOwn(flags *flag.FlagSet) {
	flags.BoolVar(&o.standalone, "standalone", false, "join no cluster; only reap and heal")
	flags.BoolVar(&o.uninstall, "uninstall", false, "remove all of Cleat's from this host, and then idle")
	flags.BoolVar(&o.handover, "handover", false, "with --uninstall, leave running pods and the overlay to the programs that Cleat replaced")
	flags.StringVar(&o.hostRoot, "host-root", "", "in a container, the `directory` of the host's root; all paths but --net-config-path and --multus-config are then the host's")
	flags.StringVar(&o.binDir, "cni-bin-dir", "/opt/cni/bin", "the runtime's plugin `directory`")
	flags.StringVar(&o.confDir, "cni-conf-dir", "/etc/cni/net.d", "the runtime's `directory` of networks")
	flags.BoolVar(&o.writeConflist, "write-conflist", false, "once ready, write 10-cleat.conflist unless the node has another primary network")
	flags.BoolFunc("network-policy", "enforce the cluster's NetworkPolicies; =false removes their rules (default: as the node last had it)", func(text string) (err error) {
		o.networkPolicy, err = strconv.ParseBool(text)
		o.policyOff = !o.networkPolicy
		return err
	})
	flags.BoolVar(&o.policyAudit, "policy-audit", false, "report what they would drop, and drop nothing")
	flags.BoolVar(&o.keepConnections, "policy-keep-connections", false, "let a connection run on that a change forbids")
	flags.BoolVar(&o.multiNetwork, "multi-network", false, "answer multus, whereabouts and calico from Kubernetes, and have the native type honour Multus's annotations")
	flags.BoolVar(&o.hotPlug, "hot-plug", false, "add and remove a running pod's interfaces as its annotation changes")
	flags.StringVar(&o.multusConfig, "multus-config", "", "Multus's daemon-config.json: write 00-multus.conf as that `file` says, and lay its keys over the plugin's")
	flags.StringVar(&o.poolNamespace, "whereabouts-namespace", "", "the `namespace` of the IPPools (default: the kubeconfig's, or kube-system)")
	flags.DurationVar(&o.reclaimEvery, "whereabouts-reclaim", 5*time.Minute, "how often to look for addresses in the IPPools that nobody has use for")
	flags.StringVar(&o.kubeletDir, "kubelet-dir", "/var/lib/kubelet", "the kubelet's `directory`, for pods' devices")
	flags.BoolVar(&o.preflight, "preflight", false, "only check that Cleat may become this Kubernetes cluster's network")
	flags.BoolVar(&o.once, "once", false, "answer one question of a plugin's, on stdin")
	flags.DurationVar(&o.etcd.Duration, "subnet-lease-duration", 24*time.Hour, "how long etcd keeps the subnet of a node that has gone")
	flags.DurationVar(&o.criGrace, "cri-grace", time.Minute, "how long the runtime must omit a sandbox before it counts as dead")
	flags.Func("cri-socket", "a runtime's CRI `socket`; may repeat (default: those of containerd, k3s, CRI-O and cri-dockerd)", func(path string) error {
		o.criSockets = append(o.criSockets, strings.TrimPrefix(path, "unix://"))
		return nil
	})
	flags.Func("masquerade-exempt", "`networks` that see pods' own addresses; may repeat", func(text string) error {
		for _, word := range list(text) {
			network, err := netip.ParsePrefix(word)
			if err != nil || network.Addr().Is4In6() || network.Bits() == 0 {
				return fmt.Errorf("%.80q is not a network such as 192.168.0.0/16; to exempt everything, leave --ip-masq out", word)
			}
			o.exempt = append(o.exempt, network.Masked())
		}
		return nil
	})
}

func (o *options) declareFlannels(flags *flag.FlagSet) (endpoints *string, marginMinutes, resyncSeconds *int) {
	flags.BoolVar(&o.kubernetes, "kube-subnet-mgr", false, "keep the shared state in Kubernetes, not in etcd")
	flags.StringVar(&o.access.Server, "kube-api-url", "", "the API server's `URL`")
	flags.StringVar(&o.access.Kubeconfig, "kubeconfig-file", "", "a kubeconfig `file`, in place of the pod's service account")
	flags.StringVar(&o.annotationPrefix, "kube-annotation-prefix", "flannel.alpha.coreos.com", "the `prefix` of the nodes' annotations")
	flags.StringVar(&o.netConf, "net-config-path", "/etc/kube-flannel/net-conf.json", "the network's configuration `file`, with Kubernetes")
	flags.BoolVar(&o.markReady, "set-node-network-unavailable", true, "once ready, set the node's condition NetworkUnavailable to false")

	endpoints = flags.String("etcd-endpoints", "http://127.0.0.1:4001,http://127.0.0.1:2379", "etcd's `URLs`, with commas")
	flags.StringVar(&o.etcd.Prefix, "etcd-prefix", "/coreos.com/network", "the `prefix` of the keys")
	flags.StringVar(&o.etcd.KeyFile, "etcd-keyfile", "", "the `file` of the client's key")
	flags.StringVar(&o.etcd.CertFile, "etcd-certfile", "", "the `file` of the client's certificate")
	flags.StringVar(&o.etcd.CAFile, "etcd-cafile", "", "the `file` of the authority that signed etcd's certificate")
	flags.StringVar(&o.etcd.Username, "etcd-username", "", "etcd's `user`")
	flags.StringVar(&o.etcd.Password, "etcd-password", "", "the user's `password`; FLANNELD_ETCD_PASSWORD keeps it out of ps")
	marginMinutes = flags.Int("subnet-lease-renew-margin", 60, "renew the subnet's lease at least this many `minutes` before its end")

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

	flags.StringVar(&o.subnetFile, "subnet-file", subnetenv.DefaultPath, "the `file` that tells the flannel plugin the node's subnet")
	flags.BoolVar(&o.masquerade, "ip-masq", false, "masquerade pods' traffic that leaves the network")
	flags.BoolVar(&o.fixedPorts, "ip-masq-fully-random-disable", false, "keep source ports where masquerade can")
	flags.BoolVar(&o.blackhole, "ip-blackhole-route", false, "drop packets for this node's addresses that no pod has")
	flags.BoolVar(&o.forward, "iptables-forward-rules", true, "let the network through a firewall that drops forwarded traffic")
	resyncSeconds = flags.Int("iptables-resync", 5, "restore rules in iptables-legacy within this many `seconds`")
	flags.StringVar(&o.healthIP, "healthz-ip", "0.0.0.0", "the `address` of /healthz, /readyz and /metrics")
	flags.UintVar(&o.healthPort, "healthz-port", 0, "their `port`; with none they are off")

	flags.BoolVar(&o.version, "version", false, "print the version")
	flags.IntVar(&o.verbosity, "v", 0, "from `level` 1 on, log each round of work")
	flags.String("vmodule", "", "accepted for flanneld's sake, and ignored")
	flags.String("log_backtrace_at", "", "accepted for flanneld's sake, and ignored")
	return endpoints, marginMinutes, resyncSeconds
}

// fromEnvironment sets the flags that the command line has not.
func fromEnvironment(flags *flag.FlagSet) (err error) {
	// Units and images often set FLANNELD_VERSION to a release's number.
	given := map[string]bool{"version": true}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
	flags.VisitAll(func(f *flag.Flag) {
		name := "FLANNELD_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := strings.TrimSuffix(os.Getenv(name), "\r"); value != "" && !given[f.Name] {
			if setErr := setFlag(flags, f, value); setErr != nil {
				err = cmp.Or(err, cluster.Errorf(name, "%w", setErr))
			}
		}
	})
	return err
}

func list(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
}

func within[T cmp.Ordered](name string, value, least, most T) error {
	if value < least || value > most {
		return cluster.Errorf(name, "%v is not between %v and %v", value, least, most)
	}
	return nil
}

func (o *options) validate() error {
	for _, family := range kernel.Families {
		if addr := *o.selection.Public.Of(family); addr.IsValid() && (kernel.FamilyOf(addr) != family || addr.Is4In6() || !addr.IsGlobalUnicast() || addr.Zone() != "") {
			return cluster.Errorf(kernel.Pick(family, "--public-ip", "--public-ipv6"), "%s is not an %s address that another host can send to", addr, family)
		}
	}
	switch {
	case o.healthIP != "" && o.healthIP != "localhost" && net.ParseIP(o.healthIP) == nil:
		return cluster.Errorf("--healthz-ip", "%.80q is not an IP address", o.healthIP)
	case len(o.exempt) > maxExempt:
		return cluster.Errorf("--masquerade-exempt", "%d networks are more than the limit of %d; merge some", len(o.exempt), maxExempt)
	case len(o.exempt) > 0 && !o.masquerade:
		return cluster.Errorf("--masquerade-exempt", "it needs --ip-masq")
	case !o.multiNetwork && (o.hotPlug || o.multusConfig != ""):
		return cluster.Errorf("--hot-plug or --multus-config", "it needs --multi-network")
	case o.networkPolicy && (o.standalone || !o.kubernetes):
		return cluster.Errorf("--network-policy", "it needs --kube-subnet-mgr, and cannot go with --standalone")
	case !o.networkPolicy && (o.policyAudit || o.keepConnections):
		return cluster.Errorf("--policy-audit or --policy-keep-connections", "it needs --network-policy")
	case o.handover && !o.uninstall:
		return cluster.Errorf("--handover", "it needs --uninstall")
	case o.standalone && (o.masquerade || o.writeConflist):
		return cluster.Errorf("--standalone", "it joins no cluster, so --ip-masq and --write-conflist have nothing to work on; leave them out")
	}
	return nil
}
