package networks

import (
	"fmt"
	"strings"
	"testing"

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

func newMixedNode(t *testing.T) *node {
	t.Helper()
	n := newNode(t).warm()
	// Debian's plugins know neither version 1.1.0 nor GC.
	for _, name := range []string{"ptp", "host-local"} {
		n.Script("old-"+name, `case $CNI_COMMAND in GC | STATUS) exit;; esac
			jq '.cniVersion = "1.0.0" | (.prevResult // empty).cniVersion = "1.0.0"' | `+reference+"/"+name)
	}
	for i, program := range []string{n.BinDir + "/old-ptp", "", n.BinDir + "/old-host-local", n.BinDir + "/ptp", ""} {
		n.spy(spies[i], program)
	}
	return n
}

func TestThirdPartiesAtEachPlace(t *testing.T) {
	n := newMixedNode(t)
	p := n.pod("p", mixed).wanting(8080).must("STATUS")
	equal(t, "calls", n.calls(), "STATUS first,STATUS later")
	p.must("ADD")
	equal(t, "calls", n.calls(), allAdds)
	n.outside.Reaches("p", nettest.HostV4, 8080)
	n.Reaches("p", "10.3.0.2", 80)
	p.must("CHECK")
	equal(t, "calls", n.calls(), strings.ReplaceAll(allAdds, "ADD", "CHECK"))
	n.isClean(p.must("DEL", "DEL"))
	equal(t, "calls", n.calls(), allDels)
}

func TestRollbackAtEachStep(t *testing.T) {
	t.Parallel()
	for _, name := range spies {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.pod("p", mixed).wanting(8080)
			for script, code := range map[string]int{refuse: 11, "exit 3": 999, "echo nonsense; exit": 6} {
				n.before(name, "ADD", script)
				refused(t, p.try("ADD"), code, name)
				n.isClean(p)
				says(t, n.calls(), "DEL "+name)
			}
		})
	}
}

func TestRollbackOfCleatsOwnSteps(t *testing.T) {
	n := newNode(t).warm()
	holder := n.pod("holder", delegating(primary)).wanting(8080).must("ADD")
	n.clean = n.state()
	p := n.pod("p", delegating(primary, secondary)).wanting(8080)
	refused(t, p.try("ADD"), 100, "holder")
	n.isClean(p)

	p.wanting(8081).Sh("ip link add net1 type bridge")
	refused(t, p.try("ADD"), 999, "secondary", "already has an interface net1")
	equal(t, "links", p.must("DEL").links(), "lo net1")
	n.isClean()
	holder.must("CHECK")
}

func TestKillAtEachStep(t *testing.T) {
	t.Parallel()
	for _, name := range spies {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.pod("p", mixed).wanting(8080)
			killed := func(verb string) {
				t.Helper()
				n.before(name, verb, "rm $me.before-$CNI_COMMAND; kill -KILL $PPID; exit 1")
				if err := p.try(verb); err == nil || !strings.Contains(err.Error(), "killed") {
					t.Fatalf("%s: got %v, want it killed", verb, err)
				}
			}
			killed("ADD")
			refused(t, p.try("CHECK"), 999, "has not finished")
			n.isClean(p.must("DEL"))
			says(t, n.calls(), "DEL "+name)

			killed("ADD")
			p.must("ADD", "CHECK")
			killed("DEL")
			n.isClean(p.must("DEL"))

			killed("ADD")
			n.Kill(p.Container)
			n.Cleat("gc")
			n.isClean()
		})
	}
}

func TestRemovalReplaysWhatAddHad(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(*node, *pod){
		"DEL":         func(n *node, p *pod) { n.Del(multus(), nettest.Call{ID: p.ID, IfName: "eth0"}) },
		"GC":          func(n *node, _ *pod) { n.gc(multus()) },
		"cleat gc":    func(n *node, p *pod) { n.Kill(p.Container); n.Cleat("gc") },
		"another ADD": func(n *node, p *pod) { n.Kill(p.Container); n.pod("next", primary).must("ADD", "DEL") },
		"torn head": func(n *node, p *pod) {
			n.Sh(`truncate -s 9 $(grep -l '"family"' /var/lib/cni/cleat/attachments/*)`)
			n.Del(multus(), p.Call())
		},
		"torn head, GC": func(n *node, p *pod) {
			n.Sh(`truncate -s 9 $(grep -l '"family"' /var/lib/cni/cleat/attachments/*)`)
			n.gc(multus(), p.ID)
			equal(n.t, "links", p.links(), "eth0 lo net1 net2")
			n.gc(multus())
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.pod("p", mixed).named("default", "web").wanting(8080).must("ADD")
			remove(n, p)
			if name == "another ADD" {
				n.Cleat("gc") // That gives third parties only a second.
			}
			n.isClean()
			for _, spy := range spies {
				equal(t, "the input of "+spy, n.given(spy, "DEL", "."), n.given(spy, "ADD", "."))
				says(t, n.Sh("cat /run/spy/%s.DEL.env", spy), "K8S_POD_NAME=web", "CNI_CONTAINERID=p")
			}
		})
	}
}

func TestDelWithTornMembers(t *testing.T) {
	n := newMixedNode(t)
	for i, network := range []string{mixed, delegating(primary, secondary)} {
		p := n.pod(fmt.Sprint("p", i), network).wanting(8080).must("ADD")
		n.Sh(`truncate -s 9 $(grep -L '"family"' /var/lib/cni/cleat/attachments/*)`)
		p.network = multus()
		n.isClean(p.must("DEL"))
	}
}

func TestRebootWithNoDel(t *testing.T) {
	n := newNode(t).warm()
	network := delegating(primary, secondary, list("theirs", plugin("ref-ptp", `"ipam":{"type":"ref-host-local","subnet":"10.3.0.0/24"}`)))
	n.pod("old", network).wanting(8080).must("ADD")
	n.Reboot()
	n.Sh("mount -t tmpfs tmpfs /opt")
	n.outside = n.Uplink()
	p := n.pod("new", network).wanting(8080).must("ADD")
	n.outside.Reaches("new", nettest.HostV4, 8080)
	n.Cleat("gc") // An ADD gives third parties only a second.
	equal(t, "states", n.States(), map[string]string{"new": "alive"})
	n.isClean(p.must("DEL"))
}

func TestThirdPartyNeverGetsAnothersNamespace(t *testing.T) {
	n := newMixedNode(t)
	other := n.pod("other", mixed).wanting(8081).must("ADD")
	n.clean = n.state()
	p := n.pod("p", mixed).wanting(8080).must("ADD")
	n.Kill(p.Container)
	n.Sh("ln -s %s %s", other.Path, p.Path)
	p.must("DEL", "DEL")
	n.isClean()
	other.must("CHECK")
}

func TestFailedDelIsKeptAndRetried(t *testing.T) {
	t.Parallel()
	for _, name := range spies {
		t.Run(name, func(t *testing.T) {
			n := newMixedNode(t)
			p := n.pod("p", mixed).wanting(8080).must("ADD")
			n.before(name, "DEL", refuse)
			refused(t, p.try("DEL"), 11, "not now", "cleat gc --force p")
			says(t, n.Rules(), "!8080")
			equal(t, "attachments that are kept", n.Sh("grep -L '\"family\"' /var/lib/cni/cleat/attachments/* | wc -l"), "1")
			n.before(name, "DEL", "")
			n.calls()
			n.isClean(p.must("DEL"))
			says(t, n.calls(), "DEL "+name)

			n.before(name, "DEL", refuse)
			refused(t, p.must("ADD").try("DEL"), 11)
			n.before(name, "DEL", "")
			n.Cleat("gc")
			n.isClean(p)
		})
	}
}

func TestMissingThirdPartyBlocksNoDel(t *testing.T) {
	n := newMixedNode(t)
	p := n.pod("p", mixed).wanting(8080).must("ADD")
	n.Sh("mv %s/below /run", n.BinDir)
	equal(t, "links", p.must("DEL").links(), "lo")
	n.Sh("mv /run/below %s", n.BinDir)
	n.Cleat("gc")
	n.isClean(p)
}

func TestUninstalledChainedPluginIsSkipped(t *testing.T) {
	n := newMixedNode(t)
	p := n.pod("p", mixed).wanting(8080).must("ADD")
	n.Sh("mv %[1]s/later %[1]s/last /run", n.BinDir)
	n.isClean(p.must("DEL"))
	says(t, n.Cleat("events"), "skipped the DEL of later", "skipped the DEL of last")

	t.Log("a missing plugin hides no other's failure")
	n.Sh("mv /run/later /run/last %s", n.BinDir)
	p.must("ADD")
	n.Sh("rm %s/later", n.BinDir)
	n.before("first", "DEL", refuse)
	refused(t, p.try("DEL"), 11, "not now")
	n.before("first", "DEL", "")
	n.isClean(p.must("DEL"))
}

func TestGCReachesEveryDelegate(t *testing.T) {
	n := newMixedNode(t)
	kept := n.pod("kept", mixed).wanting(8080).must("ADD")
	n.clean = n.state()
	dropped := n.pod("dropped", mixed).wanting(8081).must("ADD")
	n.gc(multus(), "kept")
	n.isClean(dropped)
	for i, ifName := range []string{"eth0", "eth0", "net1", "net2", "net2"} {
		equal(t, "the list of "+spies[i], n.given(spies[i], "GC", `."cni.dev/valid-attachments"`), `[{"containerID":"kept","ifname":"`+ifName+`"}]`)
	}
	kept.must("CHECK")
}

// Definitions in two namespaces may have one name.
func TestGCReachesEachNetworkOfAName(t *testing.T) {
	n := newNode(t)
	n.spy("red", "")
	n.spy("blue", "")
	api := n.cluster(map[string]string{"red": listAt("1.1.0", "lan", plugin("red")), "blue": listAt("1.1.0", "lan", plugin("blue"))})
	api.wish("red,blue")
	p := n.pod("p", delegating(primary)).named("shop", "p").must("ADD")
	n.calls()
	n.gc(p.network, "p")
	says(t, n.calls(), "GC red", "GC blue")
}

func TestGCUnderAMembersNameHarmsNobody(t *testing.T) {
	n := newMixedNode(t)
	second := listAt("1.1.0", "b", plugin("macvlan", `"ipam":{"type":"below","subnet":"10.2.0.0/24"}`))
	p := n.pod("p", delegating(primary, second, secondary)).wanting(8080).must("ADD")
	n.clean = n.state()
	for _, network := range []string{primary, second, secondary} {
		n.gc(network)
	}
	n.isClean()
	equal(t, "the IPAM's list", n.given("below", "GC", `."cni.dev/valid-attachments"`), `[{"containerID":"p","ifname":"net1"}]`)
	p.must("CHECK")
}

func TestFamiliesStartTogether(t *testing.T) {
	n := newNode(t).warm()
	var pods []*pod
	for i, id := range strings.Fields("a b c d e f g h") {
		pods = append(pods, n.pod(id, delegating(primary, secondary)).wanting(8080+i))
	}
	for _, verb := range []string{"ADD", "CHECK", "DEL"} {
		done := make(chan error)
		for _, p := range pods {
			go func() { done <- p.try(verb) }()
		}
		for range pods {
			equal(t, verb, <-done, nil)
		}
	}
	n.isClean(pods...)
}
