package networks

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// mixed has third parties at each place: first in a chain, later in one, below a link, and above one of Cleat's.
var mixed = delegating(
	listAt("1.1.0", "a", plugin("first", leasing(1)), plugin("portmap"), plugin("later"), plugin("bandwidth")),
	listAt("1.1.0", "b", plugin("macvlan", `"master":"uplink","ipam":{"type":"below","subnet":"10.2.0.0/24"}`)),
	listAt("1.1.0", "c", plugin("above", `"ipam":{"type":"host-local","subnet":"10.3.0.0/24"}`), plugin("tuning", `"mtu":1400`), plugin("last")))

var spies = []string{"first", "later", "below", "above", "last"}

const (
	allAdds = "ADD first eth0,ADD later eth0,ADD below net1,ADD above net2,ADD last net2"
	allDels = "DEL last net2,DEL above net2,DEL below net1,DEL later eth0,DEL first eth0"
)

func newMixedNode(t *testing.T) *nettest.Node {
	t.Helper()
	n := warmUp(newNode(t))
	// Debian's plugins know neither version 1.1.0 nor GC.
	for _, name := range []string{"ptp", "host-local"} {
		n.Script("old-"+name, `case $CNI_COMMAND in GC | STATUS) exit;; esac
			jq '.cniVersion = "1.0.0" | (.prevResult // empty).cniVersion = "1.0.0"' | `+reference+"/"+name)
	}
	for i, program := range []string{n.BinDir + "/old-ptp", "", n.BinDir + "/old-host-local", n.BinDir + "/ptp", ""} {
		addSpy(n, spies[i], program)
	}
	return n
}

func TestThirdPartiesAtEachPlace(t *testing.T) {
	n := newMixedNode(t)
	p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080).MustRun("STATUS")
	expect.Equal(t, "calls", takeCalls(n), "STATUS first,STATUS later")
	p.MustRun("ADD")
	expect.Equal(t, "calls", takeCalls(n), allAdds)
	n.Outside.Reaches("p", nettest.HostV4, 8080)
	n.Reaches("p", "10.3.0.2", 80)
	p.MustRun("CHECK")
	expect.Equal(t, "calls", takeCalls(n), strings.ReplaceAll(allAdds, "ADD", "CHECK"))
	wantClean(n, p.MustRun("DEL", "DEL"))
	expect.Equal(t, "calls", takeCalls(n), allDels)
}

func TestRollbackAtEachStep(t *testing.T) {
	t.Parallel()
	for _, name := range spies {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080)
			for script, code := range map[string]int{refuse: 11, "exit 3": 999, "echo nonsense; exit": 6} {
				beforeCall(n, name, "ADD", script)
				expect.Refused(t, p.Run("ADD"), code, name)
				wantClean(n, p)
				expect.Contains(t, takeCalls(n), "DEL "+name)
			}
		})
	}
}

func TestRollbackOfCleatsOwnSteps(t *testing.T) {
	n := warmUp(newNode(t))
	holder := n.NewPod("holder", delegating(primary)).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Clean = stateOf(n)
	p := n.NewPod("p", delegating(primary, secondary)).Ask(rateLimits).Publish(8080)
	expect.Refused(t, p.Run("ADD"), 100, "holder")
	wantClean(n, p)

	p.Ask(rateLimits).Publish(8081).Sh("ip link add net1 type bridge")
	expect.Refused(t, p.Run("ADD"), 999, "secondary", "already has an interface net1")
	expect.Equal(t, "links", p.MustRun("DEL").Links(), "lo net1")
	wantClean(n)
	holder.MustRun("CHECK")
}

func TestKillAtEachStep(t *testing.T) {
	t.Parallel()
	for _, name := range spies {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080)
			killed := func(verb string) {
				t.Helper()
				beforeCall(n, name, verb, "rm $me.before-$CNI_COMMAND; kill -KILL $PPID; exit 1")
				if err := p.Run(verb); err == nil || !strings.Contains(err.Error(), "killed") {
					t.Fatalf("%s: got %v, want it killed", verb, err)
				}
			}
			killed("ADD")
			expect.Refused(t, p.Run("CHECK"), 999, "has not finished")
			wantClean(n, p.MustRun("DEL"))
			expect.Contains(t, takeCalls(n), "DEL "+name)

			killed("ADD")
			p.MustRun("ADD", "CHECK")
			killed("DEL")
			wantClean(n, p.MustRun("DEL"))

			killed("ADD")
			n.Kill(p.Container)
			n.Cleat("gc")
			wantClean(n)
		})
	}
}

func TestRemovalReplaysWhatAddHad(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(*nettest.Node, *nettest.Pod){
		"DEL":      func(n *nettest.Node, p *nettest.Pod) { n.Del(multus(), nettest.Call{ID: p.ID, IfName: "eth0"}) },
		"GC":       func(n *nettest.Node, _ *nettest.Pod) { sendGC(n, multus()) },
		"cleat gc": func(n *nettest.Node, p *nettest.Pod) { n.Kill(p.Container); n.Cleat("gc") },
		"another ADD": func(n *nettest.Node, p *nettest.Pod) {
			n.Kill(p.Container)
			n.NewPod("next", primary).MustRun("ADD", "DEL")
		},
		"corrupt parent": func(n *nettest.Node, p *nettest.Pod) {
			n.Sh(`truncate -s 9 $(grep -l '"family"' /var/lib/cni/cleat/attachments/*)`)
			n.Del(multus(), p.Container.Call())
		},
		"corrupt parent, GC": func(n *nettest.Node, p *nettest.Pod) {
			n.Sh(`truncate -s 9 $(grep -l '"family"' /var/lib/cni/cleat/attachments/*)`)
			sendGC(n, multus(), p.ID)
			expect.Equal(n.T, "links", p.Links(), "eth0 lo net1 net2")
			sendGC(n, multus())
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.NewPod("p", mixed).SandboxOf("default", "web", "").Ask(rateLimits).Publish(8080).MustRun("ADD")
			remove(n, p)
			if name == "another ADD" {
				n.Cleat("gc") // That gives third parties only a second.
			}
			wantClean(n)
			for _, spy := range spies {
				expect.Equal(t, "the input of "+spy, inputOf(n, spy, "DEL", "."), inputOf(n, spy, "ADD", "."))
				expect.Contains(t, n.Sh("cat /run/spy/%s.DEL.env", spy), "K8S_POD_NAME=web", "CNI_CONTAINERID=p")
			}
		})
	}
}

func TestDelWithCorruptMembers(t *testing.T) {
	n := newMixedNode(t)
	for i, network := range []string{mixed, delegating(primary, secondary)} {
		p := n.NewPod(fmt.Sprint("p", i), network).Ask(rateLimits).Publish(8080).MustRun("ADD")
		n.Sh(`truncate -s 9 $(grep -L '"family"' /var/lib/cni/cleat/attachments/*)`)
		p.Network = multus()
		wantClean(n, p.MustRun("DEL"))
	}
}

func TestRebootWithNoDel(t *testing.T) {
	n := warmUp(newNode(t))
	network := delegating(primary, secondary, list("theirs", plugin("ref-ptp", `"ipam":{"type":"ref-host-local","subnet":"10.3.0.0/24"}`)))
	n.NewPod("old", network).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Reboot()
	n.Sh("mount -t tmpfs tmpfs /opt")
	n.Outside = n.Uplink()
	p := n.NewPod("new", network).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Outside.Reaches("new", nettest.HostV4, 8080)
	n.Cleat("gc") // An ADD gives third parties only a second.
	expect.Equal(t, "states", n.States(), map[string]string{"new": "alive"})
	wantClean(n, p.MustRun("DEL"))
}

func TestThirdPartyNeverGetsAnothersNamespace(t *testing.T) {
	n := newMixedNode(t)
	other := n.NewPod("other", mixed).Ask(rateLimits).Publish(8081).MustRun("ADD")
	n.Clean = stateOf(n)
	p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Kill(p.Container)
	n.Sh("ln -s %s %s", other.Path, p.Path)
	p.MustRun("DEL", "DEL")
	wantClean(n)
	other.MustRun("CHECK")
}

func TestFailedDelIsKeptAndRetried(t *testing.T) {
	t.Parallel()
	for _, name := range spies {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080).MustRun("ADD")
			beforeCall(n, name, "DEL", refuse)
			expect.Refused(t, p.Run("DEL"), 11, "not now", "cleat gc --force p")
			expect.Contains(t, n.Rules(), "!8080")
			expect.Equal(t, "attachments that are kept", n.Sh("grep -L '\"family\"' /var/lib/cni/cleat/attachments/* | wc -l"), "1")
			beforeCall(n, name, "DEL", "")
			takeCalls(n)
			wantClean(n, p.MustRun("DEL"))
			expect.Contains(t, takeCalls(n), "DEL "+name)

			beforeCall(n, name, "DEL", refuse)
			expect.Refused(t, p.MustRun("ADD").Run("DEL"), 11)
			beforeCall(n, name, "DEL", "")
			n.Cleat("gc")
			wantClean(n, p)
		})
	}
}

func TestMissingThirdPartyBlocksNoDel(t *testing.T) {
	n := newMixedNode(t)
	p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Sh("mv %s/below /run", n.BinDir)
	expect.Equal(t, "links", p.MustRun("DEL").Links(), "lo")
	n.Sh("mv /run/below %s", n.BinDir)
	n.Cleat("gc")
	wantClean(n, p)
}

func TestUninstalledChainedPluginIsSkipped(t *testing.T) {
	n := newMixedNode(t)
	p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Sh("mv %[1]s/later %[1]s/last /run", n.BinDir)
	wantClean(n, p.MustRun("DEL"))
	expect.Contains(t, n.Cleat("events"), "skipped the DEL of later", "skipped the DEL of last")

	t.Log("a missing plugin hides no other's failure")
	n.Sh("mv /run/later /run/last %s", n.BinDir)
	p.MustRun("ADD")
	n.Sh("rm %s/later", n.BinDir)
	beforeCall(n, "first", "DEL", refuse)
	expect.Refused(t, p.Run("DEL"), 11, "not now")
	beforeCall(n, "first", "DEL", "")
	wantClean(n, p.MustRun("DEL"))
}

func TestGCReachesEveryDelegate(t *testing.T) {
	n := newMixedNode(t)
	kept := n.NewPod("kept", mixed).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Clean = stateOf(n)
	dropped := n.NewPod("dropped", mixed).Ask(rateLimits).Publish(8081).MustRun("ADD")
	sendGC(n, multus(), "kept")
	wantClean(n, dropped)
	for i, ifName := range []string{"eth0", "eth0", "net1", "net2", "net2"} {
		expect.Equal(t, "the list of "+spies[i], inputOf(n, spies[i], "GC", `."cni.dev/valid-attachments"`), `[{"containerID":"kept","ifname":"`+ifName+`"}]`)
	}
	kept.MustRun("CHECK")
}

// Definitions in two namespaces may have one name.
func TestGCReachesEachNetworkOfAName(t *testing.T) {
	n := newNode(t)
	addSpy(n, "red", "")
	addSpy(n, "blue", "")
	api := setUpCluster(n, map[string]string{"red": listAt("1.1.0", "lan", plugin("red")), "blue": listAt("1.1.0", "lan", plugin("blue"))})
	api.annotate("red,blue")
	p := n.NewPod("p", delegating(primary)).SandboxOf("shop", "p", "").MustRun("ADD")
	takeCalls(n)
	sendGC(n, p.Network, "p")
	expect.Contains(t, takeCalls(n), "GC red", "GC blue")
}

func TestGCUnderAMembersNameHarmsNobody(t *testing.T) {
	n := newMixedNode(t)
	second := listAt("1.1.0", "b", plugin("macvlan", `"ipam":{"type":"below","subnet":"10.2.0.0/24"}`))
	p := n.NewPod("p", delegating(primary, second, secondary)).Ask(rateLimits).Publish(8080).MustRun("ADD")
	n.Clean = stateOf(n)
	for _, network := range []string{primary, second, secondary} {
		sendGC(n, network)
	}
	wantClean(n)
	expect.Equal(t, "the IPAM's list", inputOf(n, "below", "GC", `."cni.dev/valid-attachments"`), `[{"containerID":"p","ifname":"net1"}]`)
	p.MustRun("CHECK")
}

func TestFamiliesStartTogether(t *testing.T) {
	n := warmUp(newNode(t))
	var pods []*nettest.Pod
	for i, id := range strings.Fields("a b c d e f g h") {
		pods = append(pods, n.NewPod(id, delegating(primary, secondary)).Ask(rateLimits).Publish(8080+i))
	}
	for _, verb := range []string{"ADD", "CHECK", "DEL"} {
		done := make(chan error)
		for _, p := range pods {
			go func() { done <- p.Run(verb) }()
		}
		for range pods {
			expect.Equal(t, verb, <-done, nil)
		}
	}
	wantClean(n, pods...)
}
