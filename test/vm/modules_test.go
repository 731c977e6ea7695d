//go:build vm

package vm

import (
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	ipam   = `"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}`
	bridge = `{"type": "bridge", ` + ipam + `}`
	ptp    = `{"type": "ptp", ` + ipam + `}`
	shaped = ptp + `, {"type": "bandwidth", "egressRate": 8000000, "egressBurst": 800000}`
	native = `{"type": "cleat", "subnets": ["10.1.0.0/24"], "capabilities": {"portMappings": true}`
	onNFT  = native + `, "backend": "nftables"}`
)

func network(plugins string) string {
	return `{"cniVersion": "1.0.0", "name": "net", "plugins": [` + plugins + `]}`
}

// published returns a container's call with host port 8080, in TCP and UDP.
func published(c *nettest.Container) nettest.Call {
	call := c.Call()
	call.Runtime = `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}, {"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]}`
	return call
}

func wantNoModule(t *testing.T, after string, prefixes ...string) {
	t.Helper()
	for _, module := range loaded() {
		if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(module, prefix) }) {
			t.Errorf("%s loaded the module %s", after, module)
		}
	}
}

func TestDetectionLoadsNoModule(t *testing.T) {
	unload(t, loaded()...)
	h := nettest.NewHost(t, nettest.Plugins)
	detect := func(want ledger.Driver) {
		t.Helper()
		before := loaded()
		h.Must(func() error {
			var wall firewall.Firewall
			defer wall.Close()
			choice, err := wall.Detect()
			if choice.Driver != want {
				t.Errorf("detected %s, want %s", choice, want)
			}
			return err
		})
		if after := loaded(); !slices.Equal(before, after) {
			t.Errorf("detection changed the modules from %v to %v", before, after)
		}
	}
	detect(ledger.IPTablesNFT)
	h.Sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
	detect(ledger.IPTablesLegacy)
}

// Each starts on a kernel with no module, so the first ADD must have all that it needs loaded.
func TestOnlyWhatIsUsedIsLoaded(t *testing.T) {
	for name, row := range map[string]struct {
		setup, plugins string
		ports          bool
		unused         []string
	}{
		"no rules":        {plugins: bridge, unused: []string{"nf", "ip_tables", "ip6_tables", "x_tables", "br_netfilter"}},
		"nft":             {plugins: native + "}", ports: true, unused: []string{"ip_tables", "ip6_tables", "iptable_", "br_netfilter"}},
		"iptables-legacy": {setup: "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT", plugins: native + "}", ports: true, unused: []string{"nf_tables", "br_netfilter"}},
	} {
		t.Run(name, func(t *testing.T) {
			unload(t, loaded()...)
			h := nettest.NewHost(t, nettest.Plugins)
			h.Sh("%s", row.setup)
			c := h.NewContainer("c")
			c.Serve("c", 80)
			h.Add(network(row.plugins), published(c))
			if row.ports {
				h.Reaches("c", "127.0.0.1", 8080)
			}
			h.Cleat("ps")
			h.Cleat("gc")
			h.Del(network(row.plugins), c.Call())
			wantNoModule(t, "a container's life", row.unused...)
		})
	}
}

func TestMissingModuleIsNamed(t *testing.T) {
	for _, row := range []struct{ module, plugins string }{
		{"veth", ptp},
		{"bridge", bridge},
		{"macvlan", `{"type": "macvlan", "master": "eth0", ` + ipam + `}`},
		{"ipvlan", `{"type": "ipvlan", "master": "eth0", ` + ipam + `}`},
		{"8021q", `{"type": "vlan", "master": "eth0", "vlanId": 7, ` + ipam + `}`},
		{"dummy", `{"type": "dummy", ` + ipam + `}`},
		{"tun", `{"type": "tap"}`},
		{"vrf", ptp + `, {"type": "vrf", "vrfname": "blue"}`},
		{"ifb", shaped},
		{"sch_tbf", shaped},
		{"sch_ingress", shaped},
		{"cls_u32", shaped},
		{"act_mirred", shaped},
		{"nf_tables", onNFT},
		{"nf_tables", `{"type": "bridge", "macspoofchk": true}`},
		{"nft_chain_nat", onNFT},
		{"nft_nat", onNFT},
		{"nft_masq", onNFT},
		{"nft_ct", onNFT},
		{"nft_fib_inet", onNFT},
	} {
		t.Run(row.module, func(t *testing.T) {
			allow := blacklist(t, row.module)
			h := nettest.NewHost(t, nettest.Plugins)
			if strings.Contains(row.plugins, "master") {
				h.Sh("ip link add eth0 up type veth peer name far; ip link set far up")
			}
			conf, call := network(row.plugins), published(h.NewContainer("c"))
			if _, err := h.Chain("ADD", conf, call); err == nil || !strings.Contains(err.Error(), "module") || !strings.Contains(err.Error(), " "+row.module) {
				t.Errorf("got %v, want an error that names the module", err)
			}
			h.Del(conf, call)
			if leases := h.Leases("net"); len(leases) > 0 {
				t.Errorf("leases are left: %v", leases)
			}
			// Nothing may remember the failure.
			allow()
			h.Add(conf, call)
		})
	}
}

// A port works without it, but for senders that were already there.
func TestMissingConntrackModuleIsAWarning(t *testing.T) {
	blacklist(t, "nf_conntrack_netlink")
	h := nettest.NewHost(t, nettest.Plugins)
	c := h.NewContainer("c")
	c.Serve("c", 80)
	h.Add(network(onNFT), published(c))
	// The module is needed only once there are entries to look through.
	h.Reaches("c", "10.1.0.1", 8080)
	h.Del(network(onNFT), published(c))
	nettest.Eventually(t, "an event that names the module", func() bool { return strings.Contains(h.Cleat("events"), "module nf_conntrack_netlink") })
}

func TestKernelWithoutNFTablesGetsLegacyRules(t *testing.T) {
	blacklist(t, "nf_tables")
	h := nettest.NewHost(t, nettest.Plugins)
	c := h.NewContainer("c")
	c.Serve("c", 80)
	h.Add(network(native+"}"), published(c))
	h.Reaches("c", "127.0.0.1", 8080)
	h.Del(network(native+"}"), c.Call())
	if rules := h.Sh("iptables-legacy-save"); strings.Contains(rules, "CLEAT") {
		t.Errorf("rules are left:\n%s", rules)
	}
}

func TestAgentWithoutItsBackEndsModule(t *testing.T) {
	for module, says := range map[string]string{"vxlan": "module vxlan", "wireguard": "running WireGuard in the agent"} {
		t.Run(module, func(t *testing.T) {
			blacklist(t, module)
			lan := nettest.NewLAN(t)
			lan.StartEtcd()
			lan.Configure(`{"Network": "10.244.0.0/16", "Backend": {"Type": "` + module + `"}}`)
			agent := lan.Join(nettest.Plugins).StartAgent("--etcd-endpoints="+nettest.EtcdURL, "--cni-conf-dir=/var/lib/net.d")
			defer func() {
				if t.Failed() {
					t.Log(agent.Log())
				}
			}()
			nettest.Eventually(t, says, func() bool { return strings.Contains(agent.Log(), says) })
			if module == "wireguard" {
				agent.Await()
			}
		})
	}
}
