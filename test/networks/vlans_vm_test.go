//go:build vm

package networks

import (
	"testing"
)

func (p *pod) vlans() string {
	return p.node.Sh(`bridge -json -compressvlans vlan show dev %s | jq -r '[.[0].vlans[] | "\(.vlan)-\(.vlanEnd // .vlan)\(.flags // [] | join(""))"] | join(" ")'`, p.result.Interfaces[1].Name)
}

func TestBridgeVLANs(t *testing.T) {
	n := newNode(t)
	n.Serve("node", 80)
	n.outside.Serve("outside", 80)
	blue := list("blue", plugin("bridge", `"vlan":10,"isGateway":true,"ipMasq":true`, dualStack), plugin("portmap"))
	a, b := n.pod("a", blue), n.pod("b", blue).must("ADD")
	a.call = a.call.Publish(8080)
	a.must("ADD", "CHECK")
	equal(t, "VLANs", a.vlans(), "10-10PVIDEgress Untagged")
	equal(t, "the gateway", a.result.Interfaces[3].Name, "cni0.10")
	works := func() {
		t.Helper()
		b.Reaches("a", a.result.Addr(0), 80)
		a.Reaches("node", "fd01::1", 80)
		a.Reaches("outside", "192.0.2.2", 80)
		n.outside.Reaches("a", "192.0.2.1", 8080)
	}
	works()

	// The same subnet in another VLAN is another network, and a trunk is in both.
	red := n.pod("red", list("red", plugin("bridge", `"vlan":20,"preserveDefaultVlan":true,"ipam":{"type":"static","addresses":[{"address":"10.1.0.99/24"}]}`))).must("ADD", "CHECK")
	equal(t, "VLANs", red.vlans(), "1-1Egress Untagged 20-20PVIDEgress Untagged")
	red.CannotReach(a.result.Addr(0), 80)
	trunk := n.pod("trunk", list("trunk", plugin("bridge", `"vlanTrunk":[{"id":10},{"minID":19,"maxID":21},{"id":22,"minID":4000,"maxID":4094}]`))).must("ADD", "CHECK")
	equal(t, "VLANs", trunk.vlans(), "1-1PVIDEgress Untagged 10-10 19-22 4000-4094")
	trunk.Sh("ip link add v link eth0 up type vlan id 20; ip addr add 10.1.0.98/24 dev v")
	trunk.Reaches("red", "10.1.0.99", 80)

	port := a.result.Interfaces[1].Name
	for _, damage := range []string{
		"bridge vlan add dev " + port + " vid 20", "ip link set " + port + " nomaster", "ip link set cni0 type bridge vlan_filtering 0", "ip link del cni0.10", "ip link del cni0",
	} {
		n.Sh("%s", damage)
		n.Drifted(a.ID, "")
		n.Cleat("repair")
		a.must("CHECK")
		works()
		red.CannotReach(a.result.Addr(0), 80)
	}
	for _, p := range []*pod{a, b, red, trunk} {
		p.must("DEL")
	}
	n.Cleat("uninstall --bin-dir /opt/none")
	says(t, n.Sh("ip -brief link"), "!cni0", "!vgw")
}

func TestBridgeVLANsOnSomebodyElsesBridge(t *testing.T) {
	n := newNode(t)
	n.Sh("ip link add cni0 type bridge")
	p := n.pod("p", list("blue", plugin("bridge", `"vlan":10,"vlanTrunk":[{"minID":9,"maxID":11}],"isGateway":true`, leasing(1))))
	refused(t, p.try("ADD"), 7, "vlan_filtering 1")

	// The reference plugin's gateway goes on serving.
	n.Sh("ip link del cni0")
	own := n.BinDir
	n.BinDir = reference
	old := n.pod("old", list("blue", plugin("bridge", `"vlan":10,"isGateway":true`, leasing(1)))).must("ADD")
	n.BinDir = own
	equal(t, "VLANs", p.must("ADD", "CHECK").vlans(), "9-9 10-10PVIDEgress Untagged 11-11")
	p.Reaches("old", old.result.Addr(0), 80)
	n.Reaches("p", p.result.Addr(0), 80)
}
