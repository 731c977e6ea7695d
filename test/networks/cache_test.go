package networks

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const cacheDir = "/var/lib/cni/multus"

var stockNetworks = [][2]string{
	{"a", list("a", plugin("ptp", `"ipam":{"type":"host-local","subnet":"10.1.0.0/24"}`), plugin("portmap"))},
	{"b", list("b", plugin("ptp", `"ipam":{"type":"host-local","subnet":"10.2.0.0/24"}`), plugin("portmap"))},
}

// stockPod is attached by the reference plugins, with the files that Multus and libcni leave in dir.
// Its second network has an annotation's host port, which only libcni's file knows.
func stockPod(n *nettest.Node, id, dir string, port int) *nettest.Pod {
	n.T.Helper()
	p, own := n.NewPod(id, multus(`"cniDir":"`+dir+`"`, `"delegates":[`+stockNetworks[0][1]+`]`)), n.BinDir
	n.BinDir = reference
	var entries []map[string]any
	for i, ifName := range []string{"eth0", "lan"} {
		name, config, call := stockNetworks[i][0], []byte(stockNetworks[i][1]), p.Container.Call().Publish(port+i)
		call.IfName = ifName
		entries = append(entries, map[string]any{"Bytes": config, "Name": "default/" + name, "ifnameRequest": []string{"", ifName}[i]})
		n.WriteFile(fmt.Sprintf("%s/results/%s-%s-%s", dir, name, id, ifName), string(cni.JSON(map[string]any{
			"kind": "cniCacheV1", "containerId": id, "config": config, "ifName": ifName, "networkName": name, "netns": p.Path,
			"cniArgs": [][2]string{{"IgnoreUnknown", "true"}}, "capabilityArgs": json.RawMessage(call.Runtime), "result": n.Add(string(config), call).Raw,
		})))
	}
	n.WriteFile(dir+"/"+id, string(cni.JSON(entries)))
	n.BinDir = own
	return p
}

func newStockNode(t *testing.T, keepPlugins bool) *nettest.Node {
	t.Helper()
	n := newNode(t)
	if keepPlugins {
		n.Sh("ln -sf %[1]s/ptp %[1]s/portmap %[1]s/host-local %s", reference, n.BinDir)
	}
	// The reference portmap makes its IPv6 table on its first DEL.
	stockPod(n, "neighbour", cacheDir, 9000)
	n.Sh("nft add table ip6 nat")
	n.Clean = stateOf(n)
	return n
}

func TestPodsThatMultusMade(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]string{
		"whole": "", "empty": ": >p", "corrupt": "truncate -s 50 p", "zeros": "head -c 300 /dev/zero >p", "missing": "rm p",
	} {
		for _, keepPlugins := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/", keepPlugins), func(t *testing.T) {
				n := newStockNode(t, keepPlugins)
				p := stockPod(n, "p", cacheDir, 8080)
				n.Sh("cd %s; %s", cacheDir, damage)
				// Debian's portmap fails its own CHECK of a pod with no IPv6.
				if !keepPlugins {
					p.MustRun("CHECK")
				}
				wantClean(n, p.MustRun("DEL", "DEL"))
			})
		}
	}
}

func TestPodThatMultusMadeWithCorruptResults(t *testing.T) {
	n := newStockNode(t, false)
	p := stockPod(n, "p", "/run/elsewhere", 8080)
	n.Sh("truncate -s 50 /run/elsewhere/results/*")
	wantClean(n, p.MustRun("DEL"))
	expect.Equal(t, "files", n.Sh("find /run/elsewhere -type f"), "")

	// With nothing to read, the configuration still names the default network.
	p = stockPod(n, "q", "/run/elsewhere", 8080)
	n.Sh("truncate -s 50 /run/elsewhere/q /run/elsewhere/results/*")
	expect.Equal(t, "links", p.MustRun("DEL").Links(), "lan lo")
	expect.Equal(t, "leases", len(n.Leases("a")), 1)
}

func TestCacheOutlivesAFailedDel(t *testing.T) {
	n := newStockNode(t, true)
	addSpy(n, "ptp", reference+"/ptp")
	p := stockPod(n, "p", cacheDir, 8080)
	beforeCall(n, "ptp", "DEL", refuse)
	expect.Refused(t, p.Run("DEL"), 11, "not now")
	expect.Equal(t, "calls", takeCalls(n), "DEL ptp lan,DEL ptp eth0")
	beforeCall(n, "ptp", "DEL", "")
	wantClean(n, p.MustRun("DEL"))
}

func TestCachedDelKeepsAnothersNamespace(t *testing.T) {
	n := newStockNode(t, true)
	p := stockPod(n, "p", cacheDir, 8080)
	n.Kill(p.Container)
	p.Call.Netns = "/run/netns/neighbour"
	p.MustRun("DEL")
	wantClean(n)
}

func TestGCOfPodsThatMultusMade(t *testing.T) {
	n := newStockNode(t, true)
	p := stockPod(n, "p", cacheDir, 8080)
	n.Kill(p.Container)
	sendGC(n, p.Network, "neighbour", "p")
	expect.Equal(t, "leases", len(n.Leases("b")), 2)
	// The files do not say which of the runtime's networks a pod is on, so the list alone removes nothing.
	sendGC(n, p.Network)
	wantClean(n)
}

// The runtime lists such a pod under the name that its network had when Multus attached it.
func TestGCTellsDelegatesOfPodsThatMultusMade(t *testing.T) {
	n := newStockNode(t, true)
	addSpy(n, "third", "")
	sendGC(n, delegating(listAt("1.1.0", "b", plugin("third"))))
	expect.Equal(t, "the delegate's list", inputOf(n, "third", "GC", `."cni.dev/valid-attachments"`), `[{"containerID":"neighbour","ifname":"lan"}]`)
}
