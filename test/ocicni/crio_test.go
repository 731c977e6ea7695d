package ocicni_test

import (
	"math"
	"strings"
	"testing"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/ocicni"
)

// crioBridge is the kind of network that CRI-O ships, with room for three pods.
var crioBridge = list("crio", "1.1.0", `{"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true, "hairpinMode": true,
	"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}], "ranges": [
		[{"subnet": "10.85.0.0/16", "rangeEnd": "10.85.0.4"}], [{"subnet": "fd00:85::/64"}]]}}`, bandwidth)

// crioPod names no network, and files its settings under the default's name.
func (n *node) crioPod(name string) pod {
	p := n.newPod(name + strings.Repeat("0", 64-len(name)))
	p.Networks = []ocicni.NetAttachment{}
	p.RuntimeConfig = map[string]ocicni.RuntimeConfig{n.cni.GetDefaultNetworkName(): {
		Bandwidth:      &ocicni.BandwidthConfig{IngressRate: 1e7, IngressBurst: math.MaxUint32*8 - 1},
		CgroupPath:     "/kubepods.slice/" + name,
		PodAnnotations: &map[string]string{"kubernetes.io/ingress-bandwidth": "10M"},
	}}
	return p
}

// runSandbox sets up, and then takes the addresses from the status.
func (n *node) runSandbox(p pod) (addresses []string) {
	n.t.Helper()
	n.setUp(p)
	attached, err := n.podStatus(p)
	n.check(err)
	result, err := types100.GetResult(attached[0].Result)
	n.check(err)
	expect.Equal(n.t, "the result's version", attached[0].Result.Version(), "1.1.0")
	for _, ip := range result.IPs {
		addresses = append(addresses, ip.Address.IP.String())
	}
	return addresses
}

// TestCRIO replays a node's life. No namespace here ever holds a process.
func TestCRIO(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.startWatching("")
	n.wantError(n.status(), "Has your network provider started?")
	n.write("10-crio-bridge.conflist", crioBridge)
	nettest.Eventually(t, "a ready network", func() bool { return n.status() == nil })
	n.check(n.gc())
	wantClean := n.baseline(n.crioPod("f"))

	a, b, c := n.crioPod("a"), n.crioPod("b"), n.crioPod("c")
	n.runSandbox(a)
	addresses := n.runSandbox(b)
	n.runSandbox(c)
	b.ns.Serve("b", 80)
	expect.Equal(t, "addresses", len(addresses), 2)
	n.check(n.status()) // The range is full.

	t.Log("CRI-O restarts, and has lost a sandbox whose namespace is still pinned")
	n.check(n.cni.Shutdown())
	n.startWatching("")
	n.check(n.gc(a, b))
	n.check(n.status())
	expect.Equal(t, "leases", len(n.Leases("crio")), 4)
	for _, address := range addresses {
		a.ns.Reaches("b", address, 80)
	}
	for _, p := range []pod{a, b} {
		_, err := n.podStatus(p)
		n.check(err)
		n.tearDown(p)
	}
	wantClean()

	t.Log("the node reboots with a pod running")
	n.runSandbox(a)
	n.check(n.cni.Shutdown())
	n.Reboot()
	n.startWatching("")
	n.check(n.status())
	n.check(n.gc())
	expect.Equal(t, "what is left", append(n.Leases("crio"), n.cached()...), words(""))
	n.tearDown(a)
	n.runSandbox(n.crioPod("d"))
}
