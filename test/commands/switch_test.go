package commands

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func withReference(t *testing.T, network, backend string) *node {
	t.Helper()
	n := newNode(t, network, backend)
	n.Sh("cd %s; cp bridge ptp host-local portmap bandwidth firewall tuning /opt/cni/bin", reference)
	return n
}

// traces lists what the host has of a container of the reference plugins'.
func (n *node) traces(p *pod) []string {
	words := []string{`id: \"` + p.ID + `\"`, p.ID + "_eth0"}
	for i := range p.result.IPs {
		words = append(words, p.result.Addr(i)+"/", p.result.Addr(i)+":", p.result.Addr(i)+"]", "/"+p.result.Addr(i)+"\n")
	}
	for _, link := range p.result.Interfaces {
		if link.Sandbox == "" && link.Name != "br0" {
			words = append(words, link.Name)
		}
	}
	all := n.Sh("iptables-save; ip6tables-save; ip -brief link; find /var/lib/cni/networks /run/cni 2>/dev/null || true") + "\n"
	return slices.DeleteFunc(slices.Collect(strings.Lines(all)), func(line string) bool {
		return !slices.ContainsFunc(words, func(word string) bool { return strings.Contains(line, word) })
	})
}

func (n *node) hasNothingOf(pods ...*pod) {
	n.t.Helper()
	for _, p := range pods {
		if traces := n.traces(p); len(traces) > 0 {
			n.t.Fatalf("left of %s:\n%s\n%s", p.ID, strings.Join(traces, ""), n.Cleat("events"))
		}
	}
}

func TestSwitchWithContainersRunning(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := withReference(t, chain, backend)
		kept, full, bare := n.start("kept", 8080), n.start("full", 8081), n.start("bare", 8082)
		keptTraces := n.traces(kept)
		n.cleat(0, "install --replace")

		ours := n.start("ours", 8083)
		if ours.result.Addr(0) != "10.89.0.5" {
			t.Errorf("got %s, want the next address", ours.result.Addr(0))
		}
		n.serves(kept, full, bare, ours)
		_, err := n.Chain("ADD", chain, n.newPod("rival", 8080).call)
		says(t, fmt.Sprint(err), "code 100", "container kept")
		n.Del(chain, nettest.Call{ID: "rival", IfName: "eth0"})
		n.cleat(0, "doctor", "3 living containers")
		n.cleat(0, "gc", "Nothing to remove")
		n.cleat(0, "inspect 8080", "CNI-DN-", "/var/lib/cni/networks/web/10.89.0.2", "bwp")

		full.call.Prev = full.result.Raw
		if _, err := n.Chain("CHECK", chain, full.call); err != nil {
			t.Error(err)
		}
		n.Del(chain, full.call)
		n.Kill(bare.Container)
		n.Del(chain, nettest.Call{ID: "bare", IfName: "eth0"})
		n.hasNothingOf(full, bare)
		if count := strings.Count(n.Sh("iptables-save -t nat"), "\n:CNI-") - strings.Count(n.Sh("iptables-save -t nat"), "\n:CNI-HOSTPORT"); count != 2 {
			t.Errorf("%d chains of containers are left, want the two of one", count)
		}
		if !slices.Equal(n.traces(kept), keptTraces) {
			t.Errorf("the living container's things changed to:\n%s", n.traces(kept))
		}
		n.serves(kept, ours)
	})
}

var routed = `{"cniVersion": "1.0.0", "name": "web", "plugins": [
	{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/28", "routes": [{"dst": "0.0.0.0/0"}]}},
	{"type": "portmap", ` + capabilities + `}]}`

func TestSixStaleRules(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		for name, network := range map[string]string{"bridge": chain, "routed": routed} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				n := withReference(t, network, backend)
				living := n.start("living", 8080)
				var stale []*pod
				for i := range 6 {
					stale = append(stale, n.start(fmt.Sprint("stale", i), 80, 443))
				}
				for _, p := range stale {
					n.Kill(p.Container)
				}
				hostports := func() int { return strings.Count(n.Sh("iptables-save -t nat"), "-A CNI-HOSTPORT-DNAT") }
				if hostports() != 7 {
					t.Fatalf("the reference plugins left %d rules", hostports())
				}
				n.cleat(0, "install --replace")
				// Where running plugins cannot be seen, a routed network's lease must be a minute old.
				n.Sh("touch -d '1 hour ago' /var/lib/cni/networks/web/*")
				n.diagnoses("leftovers", "container stale0 is gone", "container stale5 is gone", "host ports", "lease", "cleat gc", "!living")
				n.untouched(func() { n.cleat(0, "gc --dry-run", "would remove  stale5", "host ports, ", "!living") })

				ingress := n.start("ingress", 80, 443)
				n.serves(ingress, living)
				n.cleat(0, "gc", "!kept")
				n.hasNothingOf(stale...)
				if hostports() != 1 {
					t.Errorf("%d rules are left, want the living container's", hostports())
				}
				n.serves(ingress, living)
				n.cleat(0, "doctor")
			})
		}
	})
}

func TestGCOfStaleRulesWithNoConfiguration(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		for _, network := range []string{chain, routed} {
			n := withReference(t, network, backend)
			living, stale := n.start("living", 8080), n.start("stale", 80)
			n.Kill(stale.Container)
			n.cleat(0, "install --replace")
			n.Sh("rm /etc/cni/net.d/*; touch -d '1 hour ago' /var/lib/cni/networks/web/*")
			n.cleat(0, "gc", "!kept")
			n.hasNothingOf(stale)
			n.serves(living)
		}
	})
}

func TestStaleRuleWhoseAddressWasGivenAgain(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	stale := n.start("stale", 80)
	n.Kill(stale.Container)
	// As a home-made collector would.
	n.Sh("rm /var/lib/cni/networks/web/[1fl][0da]*")
	heir := n.start("heir", 8080)
	if heir.result.Addr(0) != stale.result.Addr(0) {
		t.Fatalf("got %s, want %s again", heir.result.Addr(0), stale.result.Addr(0))
	}
	n.Sh("iptables -P FORWARD DROP")
	n.cleat(0, "install --replace")
	n.serves(n.start("ingress", 80))
	n.cleat(0, "events", "has passed to container heir")
	n.cleat(0, "gc", "Nothing to remove")

	// Nor does the late DEL take the rules that name only the address.
	stale.call.Prev = stale.result.Raw
	n.Del(chain, stale.call)
	says(t, n.Sh("iptables-save"), `!id: \"stale`, `id: \"heir`, "-A CNI-FORWARD -s "+heir.result.Addr(0))
}

func TestNewSandboxTakesItsPodsPortFromTheReference(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	old := n.start("old", 80)
	n.Sh("mkdir /var/lib/cni/results")
	n.write("/var/lib/cni/results/web-old-eth0", `{"kind": "cniCacheV1", "containerId": "old", "cniArgs": [["K8S_POD_UID", "uid-new"]]}`)
	n.cleat(0, "install --replace")
	n.serves(n.start("new", 80))
	n.Reaches("old", old.result.Addr(0), 80)
}

func TestContainersThatTheHostsLinksDoNotShow(t *testing.T) {
	t.Parallel()
	n := withReference(t, `{"cniVersion": "1.0.0", "name": "lan", "plugins": [
		{"type": "macvlan", "master": "uplink", "ipam": {"type": "host-local", "subnet": "10.50.0.0/28"}},
		{"type": "portmap", `+capabilities+`}, {"type": "firewall"}]}`, "nft")
	n.Sh("cp %s/macvlan /opt/cni/bin", reference)
	living, gone := n.start("living", 8080), n.start("gone", 8081)
	gone.Destroy()
	n.cleat(0, "install --replace")
	traces := n.traces(living)

	n.cleat(0, "gc", "kept    gone", "lease", "!living")
	n.Sh("rm /etc/cni/net.d/*; touch -d '1 hour ago' /var/lib/cni/networks/lan/*")
	n.cleat(0, "gc", "!living")
	if leases := n.Leases("lan"); len(leases) != 2 {
		t.Errorf("got the leases %v, want both", leases)
	}
	_, err := n.Chain("ADD", native, n.newPod("rival", 8080).call)
	says(t, fmt.Sprint(err), "code 100", "container living")
	// The network becomes a bridge, on which it has no port.
	n.Sh("rm -r /run/cleat")
	n.Add(`{"cniVersion": "1.0.0", "name": "lan", "plugins": [{"type": "cleat", "subnets": ["10.50.0.0/28"]}]}`, n.newPod("new").call)
	if !slices.Equal(n.traces(living), traces) {
		t.Errorf("the living container's things changed to:\n%s", n.traces(living))
	}
}

func TestOneAddressOnTwoNetworks(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	n.start("theirs", 8080)
	n.cleat(0, "install --replace")
	n.Add(strings.NewReplacer(`"web"`, `"twin"`, "br0", "br1").Replace(chain), n.newPod("ours").call)
	n.cleat(0, "gc", "Nothing to remove")
}

func TestChainThatNothingReachesHoldsNoPort(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	n.start("theirs", 8080)
	n.Sh("iptables -t nat -F CNI-HOSTPORT-DNAT; ip6tables -t nat -F CNI-HOSTPORT-DNAT")
	n.cleat(0, "install --replace")
	n.serves(n.start("ours", 8080))
}

func TestHandoverThatIsCalledOff(t *testing.T) {
	t.Parallel()
	n := installed(t, chain, "nft")
	deleted := n.start("deleted", 8080)
	forced := n.start("forced", 8081)
	n.cleat(0, "uninstall --handover", "keep /opt/cni/bin/bridge, as it replaced nothing")
	n.Del(chain, deleted.call)
	n.hasNothingOf(deleted)
	n.cleat(0, "uninstall --force --bin-dir /opt/elsewhere", "not installed there")
	n.hasNothingOf(forced)
}

func TestHandover(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := withReference(t, chain, backend)
		theirs := n.plugins()
		n.cleat(0, "install --replace")
		a, b := n.start("a", 8080), n.start("b", 8081)

		n.untouched(func() { n.cleat(0, "uninstall --handover --dry-run", "would put back /opt/cni/bin/bridge") })
		n.cleat(0, "uninstall --handover", "/opt/cni/bin/cleat gc")
		n.Sh("cmp /opt/cni/bin/bridge %s/bridge", reference)
		// Deleting the qdisc would pause the bridge under the running containers.
		says(t, n.Sh("tc qdisc show dev br0; tc filter show dev br0 ingress"), "clsact", "!bpf")
		c := n.start("c", 8082)
		if c.result.Addr(0) != "10.89.0.4" {
			t.Errorf("the reference host-local gave %s, want the next address", c.result.Addr(0))
		}
		n.serves(a, b, c)

		a.call.Prev = a.result.Raw
		n.Del(chain, a.call)
		if slices.Contains(n.Leases("web"), a.result.Addr(0)) {
			t.Error("the reference DEL left the lease")
		}
		// What Cleat left shadows nothing meanwhile.
		d := n.start("d", 8080)
		n.serves(d)
		says(t, n.exits(0, "/opt/cni/bin/cleat gc"), "removed  a ", "as by another plugin's DEL")
		n.serves(b, c, d)

		n.Del(chain, b.call)
		b.Destroy()
		n.cleat(0, "gc", "removed")
		n.hasNothingOf(a, b)
		n.cleat(0, "uninstall", "keep bridge br0")
		says(t, strings.ToLower(n.Rules()), "!cleat")
		n.serves(c, d)
		n.Reaches("d", "127.0.0.1", 8080)
		if n.plugins() != theirs {
			t.Errorf("the plugins are now:\n%s", n.plugins())
		}
	})
}
