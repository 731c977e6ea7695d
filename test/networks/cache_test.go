package networks

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
)

const cacheDir = "/var/lib/cni/multus"

var stockNetworks = [][2]string{
	{"a", list("a", plugin("ptp", `"ipam":{"type":"host-local","subnet":"10.1.0.0/24"}`), plugin("portmap"))},
	{"b", list("b", plugin("ptp", `"ipam":{"type":"host-local","subnet":"10.2.0.0/24"}`), plugin("portmap"))},
}

// stockPod is attached by the reference plugins, with the files that Multus and libcni leave in dir.
// Its second network has an annotation's host port, which only libcni's file knows.
func (n *node) stockPod(id, dir string, port int) *pod {
	n.t.Helper()
	p, own := n.pod(id, multus(`"cniDir":"`+dir+`"`, `"delegates":[`+stockNetworks[0][1]+`]`)), n.BinDir
	n.BinDir = reference
	var entries []map[string]any
	for i, ifName := range []string{"eth0", "lan"} {
		name, config, call := stockNetworks[i][0], []byte(stockNetworks[i][1]), p.Call().Publish(port+i)
		call.IfName = ifName
		entries = append(entries, map[string]any{"Bytes": config, "Name": "default/" + name, "ifnameRequest": []string{"", ifName}[i]})
		n.write(fmt.Sprintf("%s/results/%s-%s-%s", dir, name, id, ifName), string(cni.JSON(map[string]any{
			"kind": "cniCacheV1", "containerId": id, "config": config, "ifName": ifName, "networkName": name, "netns": p.Path,
			"cniArgs": [][2]string{{"IgnoreUnknown", "true"}}, "capabilityArgs": json.RawMessage(call.Runtime), "result": n.Add(string(config), call).Raw,
		})))
	}
	n.write(dir+"/"+id, string(cni.JSON(entries)))
	n.BinDir = own
	return p
}

func newStockNode(t *testing.T, keepPlugins bool) *node {
	t.Helper()
	n := newNode(t)
	if keepPlugins {
		n.Sh("ln -sf %[1]s/ptp %[1]s/portmap %[1]s/host-local %s", reference, n.BinDir)
	}
	// The reference portmap makes its IPv6 table on its first DEL.
	n.stockPod("neighbour", cacheDir, 9000)
	n.Sh("nft add table ip6 nat")
	n.clean = n.state()
	return n
}

func TestPodsThatMultusMade(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]string{
		"whole": "", "empty": ": >p", "torn": "truncate -s 50 p", "zeros": "head -c 300 /dev/zero >p", "missing": "rm p",
	} {
		for _, keepPlugins := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/", keepPlugins), func(t *testing.T) {
				n := newStockNode(t, keepPlugins)
				p := n.stockPod("p", cacheDir, 8080)
				n.Sh("cd %s; %s", cacheDir, damage)
				// Debian's portmap fails its own CHECK of a pod with no IPv6.
				if !keepPlugins {
					p.must("CHECK")
				}
				n.isClean(p.must("DEL", "DEL"))
			})
		}
	}
}

func TestPodThatMultusMadeWithTornResults(t *testing.T) {
	n := newStockNode(t, false)
	p := n.stockPod("p", "/run/elsewhere", 8080)
	n.Sh("truncate -s 50 /run/elsewhere/results/*")
	n.isClean(p.must("DEL"))
	equal(t, "files", n.Sh("find /run/elsewhere -type f"), "")

	// With nothing to read, the configuration still names the default network.
	p = n.stockPod("q", "/run/elsewhere", 8080)
	n.Sh("truncate -s 50 /run/elsewhere/q /run/elsewhere/results/*")
	equal(t, "links", p.must("DEL").links(), "lan lo")
	equal(t, "leases", len(n.Leases("a")), 1)
}

func TestCacheOutlivesAFailedDel(t *testing.T) {
	n := newStockNode(t, true)
	n.spy("ptp", reference+"/ptp")
	p := n.stockPod("p", cacheDir, 8080)
	n.before("ptp", "DEL", refuse)
	refused(t, p.try("DEL"), 11, "not now")
	equal(t, "calls", n.calls(), "DEL ptp lan,DEL ptp eth0")
	n.before("ptp", "DEL", "")
	n.isClean(p.must("DEL"))
}

func TestCachedDelSparesAnothersNamespace(t *testing.T) {
	n := newStockNode(t, true)
	p := n.stockPod("p", cacheDir, 8080)
	n.Kill(p.Container)
	p.call.Netns = "/run/netns/neighbour"
	p.must("DEL")
	n.isClean()
}

func TestGCOfPodsThatMultusMade(t *testing.T) {
	n := newStockNode(t, true)
	p := n.stockPod("p", cacheDir, 8080)
	n.Kill(p.Container)
	n.gc(p.network, "neighbour", "p")
	equal(t, "leases", len(n.Leases("b")), 2)
	// The files do not say which of the runtime's networks a pod is on, so the list alone condemns nobody.
	n.gc(p.network)
	n.isClean()
}

// The runtime lists such a pod under the name that its network had when Multus attached it.
func TestGCTellsDelegatesOfPodsThatMultusMade(t *testing.T) {
	n := newStockNode(t, true)
	n.spy("third", "")
	n.gc(delegating(listAt("1.1.0", "b", plugin("third"))))
	equal(t, "the delegate's list", n.given("third", "GC", `."cni.dev/valid-attachments"`), `[{"containerID":"neighbour","ifname":"lan"}]`)
}
