package commands

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func withReference(t *testing.T, network, backend string) *nettest.Node {
	t.Helper()
	n := newNode(t, network, backend)
	n.Sh("cd %s; cp bridge ptp host-local portmap bandwidth firewall tuning /opt/cni/bin", reference)
	return n
}

// tracesOf lists what the host has of a container of the reference plugins'.
func tracesOf(n *nettest.Node, p *nettest.Pod) []string {
	words := []string{`id: \"` + p.ID + `\"`, p.ID + "_eth0"}
	for i := range p.Result.IPs {
		words = append(words, p.Result.Addr(i)+"/", p.Result.Addr(i)+":", p.Result.Addr(i)+"]", "/"+p.Result.Addr(i)+"\n")
	}
	for _, link := range p.Result.Interfaces {
		if link.Sandbox == "" && link.Name != "br0" {
			words = append(words, link.Name)
		}
	}
	all := n.Sh("iptables-save; ip6tables-save; ip -brief link; find /var/lib/cni/networks /run/cni 2>/dev/null || true") + "\n"
	return slices.DeleteFunc(slices.Collect(strings.Lines(all)), func(line string) bool {
		return !slices.ContainsFunc(words, func(word string) bool { return strings.Contains(line, word) })
	})
}

func wantNothingOf(n *nettest.Node, pods ...*nettest.Pod) {
	n.T.Helper()
	for _, p := range pods {
		if traces := tracesOf(n, p); len(traces) > 0 {
			n.T.Fatalf("left of %s:\n%s\n%s", p.ID, strings.Join(traces, ""), n.Cleat("events"))
		}
	}
}

func TestSwitchWithContainersRunning(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := withReference(t, chain, backend)
		kept, full, bare := startPod(n, "kept", 8080), startPod(n, "full", 8081), startPod(n, "bare", 8082)
		keptTraces := tracesOf(n, kept)
		runCleat(n, 0, "install --replace")

		ours := startPod(n, "ours", 8083)
		if ours.Result.Addr(0) != "10.89.0.5" {
			t.Errorf("got %s, want the next address", ours.Result.Addr(0))
		}
		n.Serves(kept, full, bare, ours)
		_, err := n.Chain("ADD", chain, newPod(n, "rival", 8080).Call)
		expect.Contains(t, fmt.Sprint(err), "code 100", "container kept")
		n.Del(chain, nettest.Call{ID: "rival", IfName: "eth0"})
		runCleat(n, 0, "doctor", "3 living containers")
		runCleat(n, 0, "gc", "Nothing to remove")
		runCleat(n, 0, "inspect 8080", "CNI-DN-", "/var/lib/cni/networks/web/10.89.0.2", "bwp")

		full.Call.Prev = full.Result.Raw
		if _, err := n.Chain("CHECK", chain, full.Call); err != nil {
			t.Error(err)
		}
		n.Del(chain, full.Call)
		n.Kill(bare.Container)
		n.Del(chain, nettest.Call{ID: "bare", IfName: "eth0"})
		wantNothingOf(n, full, bare)
		if count := strings.Count(n.Sh("iptables-save -t nat"), "\n:CNI-") - strings.Count(n.Sh("iptables-save -t nat"), "\n:CNI-HOSTPORT"); count != 2 {
			t.Errorf("%d chains of containers are left, want the two of one", count)
		}
		if !slices.Equal(tracesOf(n, kept), keptTraces) {
			t.Errorf("the living container's things changed to:\n%s", tracesOf(n, kept))
		}
		n.Serves(kept, ours)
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
				living := startPod(n, "living", 8080)
				var stale []*nettest.Pod
				for i := range 6 {
					stale = append(stale, startPod(n, fmt.Sprint("stale", i), 80, 443))
				}
				for _, p := range stale {
					n.Kill(p.Container)
				}
				hostports := func() int { return strings.Count(n.Sh("iptables-save -t nat"), "-A CNI-HOSTPORT-DNAT") }
				if hostports() != 7 {
					t.Fatalf("the reference plugins left %d rules", hostports())
				}
				runCleat(n, 0, "install --replace")
				// Where running plugins cannot be seen, a routed network's lease must be a minute old.
				n.Sh("touch -d '1 hour ago' /var/lib/cni/networks/web/*")
				wantDiagnosis(n, "leftovers", "container stale0 is gone", "container stale5 is gone", "host ports", "lease", "cleat gc", "!living")
				wantUntouched(n, func() { runCleat(n, 0, "gc --dry-run", "would remove  stale5", "host ports, ", "!living") })

				ingress := startPod(n, "ingress", 80, 443)
				n.Serves(ingress, living)
				runCleat(n, 0, "gc", "!kept")
				wantNothingOf(n, stale...)
				if hostports() != 1 {
					t.Errorf("%d rules are left, want the living container's", hostports())
				}
				n.Serves(ingress, living)
				runCleat(n, 0, "doctor")
			})
		}
	})
}

func TestGCOfStaleRulesWithNoConfiguration(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		for _, network := range []string{chain, routed} {
			n := withReference(t, network, backend)
			living, stale := startPod(n, "living", 8080), startPod(n, "stale", 80)
			n.Kill(stale.Container)
			runCleat(n, 0, "install --replace")
			n.Sh("rm /etc/cni/net.d/*; touch -d '1 hour ago' /var/lib/cni/networks/web/*")
			runCleat(n, 0, "gc", "!kept")
			wantNothingOf(n, stale)
			n.Serves(living)
		}
	})
}

func TestStaleRuleWhoseAddressWasGivenAgain(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	stale := startPod(n, "stale", 80)
	n.Kill(stale.Container)
	// As a home-made collector would.
	n.Sh("rm /var/lib/cni/networks/web/[1fl][0da]*")
	successor := startPod(n, "heir", 8080)
	if successor.Result.Addr(0) != stale.Result.Addr(0) {
		t.Fatalf("got %s, want %s again", successor.Result.Addr(0), stale.Result.Addr(0))
	}
	n.Sh("iptables -P FORWARD DROP")
	runCleat(n, 0, "install --replace")
	n.Serves(startPod(n, "ingress", 80))
	runCleat(n, 0, "events", "has passed to container heir")
	runCleat(n, 0, "gc", "Nothing to remove")

	// Nor does the late DEL take the rules that name only the address.
	stale.Call.Prev = stale.Result.Raw
	n.Del(chain, stale.Call)
	expect.Contains(t, n.Sh("iptables-save"), `!id: \"stale`, `id: \"heir`, "-A CNI-FORWARD -s "+successor.Result.Addr(0))
}

func TestNewSandboxTakesItsPodsPortFromTheReference(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	old := startPod(n, "old", 80)
	n.Sh("mkdir /var/lib/cni/results")
	n.WriteFile("/var/lib/cni/results/web-old-eth0", `{"kind": "cniCacheV1", "containerId": "old", "cniArgs": [["K8S_POD_UID", "uid-new"]]}`)
	runCleat(n, 0, "install --replace")
	n.Serves(startPod(n, "new", 80))
	n.Reaches("old", old.Result.Addr(0), 80)
}

func TestContainersThatTheHostsLinksDoNotShow(t *testing.T) {
	t.Parallel()
	n := withReference(t, `{"cniVersion": "1.0.0", "name": "lan", "plugins": [
		{"type": "macvlan", "master": "uplink", "ipam": {"type": "host-local", "subnet": "10.50.0.0/28"}},
		{"type": "portmap", `+capabilities+`}, {"type": "firewall"}]}`, "nft")
	n.Sh("cp %s/macvlan /opt/cni/bin", reference)
	living, gone := startPod(n, "living", 8080), startPod(n, "gone", 8081)
	gone.Destroy()
	runCleat(n, 0, "install --replace")
	traces := tracesOf(n, living)

	runCleat(n, 0, "gc", "kept    gone", "lease", "!living")
	n.Sh("rm /etc/cni/net.d/*; touch -d '1 hour ago' /var/lib/cni/networks/lan/*")
	runCleat(n, 0, "gc", "!living")
	if leases := n.Leases("lan"); len(leases) != 2 {
		t.Errorf("got the leases %v, want both", leases)
	}
	_, err := n.Chain("ADD", native, newPod(n, "rival", 8080).Call)
	expect.Contains(t, fmt.Sprint(err), "code 100", "container living")
	// The network becomes a bridge, on which it has no port.
	n.Sh("rm -r /run/cleat")
	n.Add(`{"cniVersion": "1.0.0", "name": "lan", "plugins": [{"type": "cleat", "subnets": ["10.50.0.0/28"]}]}`, newPod(n, "new").Call)
	if !slices.Equal(tracesOf(n, living), traces) {
		t.Errorf("the living container's things changed to:\n%s", tracesOf(n, living))
	}
}

func TestOneAddressOnTwoNetworks(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	startPod(n, "theirs", 8080)
	runCleat(n, 0, "install --replace")
	n.Add(strings.NewReplacer(`"web"`, `"twin"`, "br0", "br1").Replace(chain), newPod(n, "ours").Call)
	runCleat(n, 0, "gc", "Nothing to remove")
}

func TestChainThatNothingReachesHoldsNoPort(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	startPod(n, "theirs", 8080)
	n.Sh("iptables -t nat -F CNI-HOSTPORT-DNAT; ip6tables -t nat -F CNI-HOSTPORT-DNAT")
	runCleat(n, 0, "install --replace")
	n.Serves(startPod(n, "ours", 8080))
}

func TestHandoverThatIsCalledOff(t *testing.T) {
	t.Parallel()
	n := installed(t, chain, "nft")
	deleted := startPod(n, "deleted", 8080)
	forced := startPod(n, "forced", 8081)
	runCleat(n, 0, "uninstall --handover", "keep /opt/cni/bin/bridge, as it replaced nothing")
	n.Del(chain, deleted.Call)
	wantNothingOf(n, deleted)
	runCleat(n, 0, "uninstall --force --bin-dir /opt/elsewhere", "not installed there")
	wantNothingOf(n, forced)
}

func TestHandover(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := withReference(t, chain, backend)
		theirs := pluginsOf(n)
		runCleat(n, 0, "install --replace")
		a, b := startPod(n, "a", 8080), startPod(n, "b", 8081)

		wantUntouched(n, func() { runCleat(n, 0, "uninstall --handover --dry-run", "would put back /opt/cni/bin/bridge") })
		runCleat(n, 0, "uninstall --handover", "/opt/cni/bin/cleat gc")
		n.Sh("cmp /opt/cni/bin/bridge %s/bridge", reference)
		// Deleting the qdisc would pause the bridge under the running containers.
		expect.Contains(t, n.Sh("tc qdisc show dev br0; tc filter show dev br0 ingress"), "clsact", "!bpf")
		c := startPod(n, "c", 8082)
		if c.Result.Addr(0) != "10.89.0.4" {
			t.Errorf("the reference host-local gave %s, want the next address", c.Result.Addr(0))
		}
		n.Serves(a, b, c)

		a.Call.Prev = a.Result.Raw
		n.Del(chain, a.Call)
		if slices.Contains(n.Leases("web"), a.Result.Addr(0)) {
			t.Error("the reference DEL left the lease")
		}
		// What Cleat left shadows nothing meanwhile.
		d := startPod(n, "d", 8080)
		n.Serves(d)
		expect.Contains(t, runScript(n, 0, "/opt/cni/bin/cleat gc"), "removed  a ", "as by another plugin's DEL")
		n.Serves(b, c, d)

		n.Del(chain, b.Call)
		b.Destroy()
		runCleat(n, 0, "gc", "removed")
		wantNothingOf(n, a, b)
		runCleat(n, 0, "uninstall", "keep bridge br0")
		expect.Contains(t, strings.ToLower(n.Rules()), "!cleat")
		n.Serves(c, d)
		n.Reaches("d", "127.0.0.1", 8080)
		if pluginsOf(n) != theirs {
			t.Errorf("the plugins are now:\n%s", pluginsOf(n))
		}
	})
}

func TestDoctorNoticesAFlushOfTheReferencePluginsRules(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := withReference(t, chain, backend)
		start := func(id string, port int) *nettest.Pod {
			p := startPod(n, id, port)
			n.Sh("mkdir -p %s", resultcache.RuntimeDir)
			n.WriteFile(resultcache.RuntimeDir+"/web-"+id+"-eth0", cacheEntryOf(t, p))
			return p
		}
		theirs := start("theirs", 8080)
		runCleat(n, 0, "install --replace")
		start("ours", 8081)
		runCleat(n, 0, "doctor")

		n.Sh("iptables -t nat -F PREROUTING")
		runCleat(n, 0, "repair")
		n.Outside.CannotReach(n.V4, 8080)
		wantDiagnosis(n, "drift", "container theirs", "0.0.0.0:8080", "![::]:8080", "restart the container", "!masquerade", "!container ours")
		n.Sh("iptables -t nat -F; ip6tables -t nat -F")
		runCleat(n, 0, "repair")
		wantDiagnosis(n, "drift", "container theirs", "8080", "masquerade", "!container ours")

		// The cache outlasts a container.
		theirs.MustRun("DEL")
		runCleat(n, 0, "doctor")
	})
}

// The runtime finishes an ADD just after the doctor has listed the rules.
func TestDoctorPassesOverAContainerThatStartsMeanwhile(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	startPod(n, "early", 8080)
	n.Sh("mkdir -p /run/bin %s; iptables-nft-save >/run/listing", resultcache.RuntimeDir)
	n.WriteFile("/run/entry", cacheEntryOf(t, startPod(n, "late", 8081)))
	n.WriteFile("/run/bin/iptables-nft-save", "#!/bin/sh\ncat /run/listing; cp /run/entry "+resultcache.RuntimeDir+"/web-late-eth0\n")
	runCleat(n, 0, "install --replace")
	runScript(n, 0, "chmod +x /run/bin/*; PATH=/run/bin:$PATH "+nettest.Plugins+"/cleat doctor")
	n.Sh("test -e %s/web-late-eth0", resultcache.RuntimeDir)
}

// cacheEntryOf returns what a runtime caches for a pod on the network chain.
func cacheEntryOf(t *testing.T, p *nettest.Pod) string {
	return string(cni.JSON(resultcache.Entry{
		Kind: resultcache.Kind, ContainerID: p.ID, Network: "web", IfName: "eth0", Config: []byte(chain),
		Capabilities: expect.Decode[map[string]any](t, p.Call.Runtime), Result: []byte(p.Result.Raw),
	}))
}
