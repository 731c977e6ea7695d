//go:build vm

package networks

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func vlansOf(p *nettest.Pod) string {
	return p.Node.Sh(`bridge -json -compressvlans vlan show dev %s | jq -r '[.[0].vlans[] | "\(.vlan)-\(.vlanEnd // .vlan)\(.flags // [] | join(""))"] | join(" ")'`, p.Result.Interfaces[1].Name)
}

func TestBridgeVLANs(t *testing.T) {
	n := newNode(t)
	n.Serve("node", 80)
	n.Outside.Serve("outside", 80)
	blue := list("blue", plugin("bridge", `"vlan":10,"isGateway":true,"ipMasq":true`, dualStack), plugin("portmap"))
	a, b := n.NewPod("a", blue), n.NewPod("b", blue).MustRun("ADD")
	a.Call = a.Call.Publish(8080)
	a.MustRun("ADD", "CHECK")
	expect.Equal(t, "VLANs", vlansOf(a), "10-10PVIDEgress Untagged")
	expect.Equal(t, "the gateway", a.Result.Interfaces[3].Name, "cni0.10")
	works := func() {
		t.Helper()
		b.Reaches("a", a.Result.Addr(0), 80)
		a.Reaches("node", "fd01::1", 80)
		a.Reaches("outside", "192.0.2.2", 80)
		n.Outside.Reaches("a", "192.0.2.1", 8080)
	}
	works()

	// The same subnet in another VLAN is another network, and a trunk is in both.
	red := n.NewPod("red", list("red", plugin("bridge", `"vlan":20,"preserveDefaultVlan":true,"ipam":{"type":"static","addresses":[{"address":"10.1.0.99/24"}]}`))).MustRun("ADD", "CHECK")
	expect.Equal(t, "VLANs", vlansOf(red), "1-1Egress Untagged 20-20PVIDEgress Untagged")
	red.CannotReach(a.Result.Addr(0), 80)
	trunk := n.NewPod("trunk", list("trunk", plugin("bridge", `"vlanTrunk":[{"id":10},{"minID":19,"maxID":21},{"id":22,"minID":4000,"maxID":4094}]`))).MustRun("ADD", "CHECK")
	expect.Equal(t, "VLANs", vlansOf(trunk), "1-1PVIDEgress Untagged 10-10 19-22 4000-4094")
	trunk.Sh("ip link add v link eth0 up type vlan id 20; ip addr add 10.1.0.98/24 dev v")
	trunk.Reaches("red", "10.1.0.99", 80)

	port := a.Result.Interfaces[1].Name
	for _, damage := range []string{
		"bridge vlan add dev " + port + " vid 20", "ip link set " + port + " nomaster", "ip link set cni0 type bridge vlan_filtering 0", "ip link del cni0.10", "ip link del cni0",
	} {
		n.Sh("%s", damage)
		n.Drifted(a.ID, "")
		n.Cleat("repair")
		a.MustRun("CHECK")
		works()
		red.CannotReach(a.Result.Addr(0), 80)
	}
	for _, p := range []*nettest.Pod{a, b, red, trunk} {
		p.MustRun("DEL")
	}
	n.Cleat("uninstall --bin-dir /opt/none")
	expect.Contains(t, n.Sh("ip -brief link"), "!cni0", "!vgw")
}

func TestBridgeVLANsOnSomebodyElsesBridge(t *testing.T) {
	n := newNode(t)
	n.Sh("ip link add cni0 type bridge")
	p := n.NewPod("p", list("blue", plugin("bridge", `"vlan":10,"vlanTrunk":[{"minID":9,"maxID":11}],"isGateway":true`, leasing(1))))
	expect.Refused(t, p.Run("ADD"), 7, "vlan_filtering 1")

	// The reference plugin's gateway goes on serving.
	n.Sh("ip link del cni0")
	own := n.BinDir
	n.BinDir = reference
	old := n.NewPod("old", list("blue", plugin("bridge", `"vlan":10,"isGateway":true`, leasing(1)))).MustRun("ADD")
	n.BinDir = own
	expect.Equal(t, "VLANs", vlansOf(p.MustRun("ADD", "CHECK")), "9-9 10-10PVIDEgress Untagged 11-11")
	p.Reaches("old", old.Result.Addr(0), 80)
	n.Reaches("p", p.Result.Addr(0), 80)
}
