package networks

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestCheckLetsTheInterfaceDecideOnAThirdPartysFailure(t *testing.T) {
	n := newMixedNode(t)
	p := n.pod("p", mixed).wanting(8080).must("ADD")
	for _, name := range spies {
		n.before(name, "CHECK", `echo '{"code":999,"msg":"`+name+` is upset"}'; exit 1`)
	}
	// The port's plugin comes after one that fails.
	n.Sh("nft flush ruleset")
	err := p.try("CHECK")
	for _, name := range spies {
		nettest.Logged(t, err, name+" is upset")
	}
	n.outside.Reaches("p", nettest.HostV4, 8080)

	n.Sh("rm %s/first", n.BinDir)
	nettest.Logged(t, p.try("CHECK"), `failed to find plugin "first"`)
	p.Sh("ip addr flush dev net2")
	refused(t, p.try("CHECK"), 999, "above is upset", "net2 lacks the address")
}

func TestCheckOfSeveralNetworksWithNoRecord(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", delegating(primary, secondary)).must("ADD")
	n.Sh("truncate -s 9 /var/lib/cni/cleat/attachments/*")
	nettest.Logged(t, p.try("CHECK"), "no record")
	p.Sh("ip link set eth0 down")
	refused(t, p.try("CHECK"), 3, "eth0 is down")
}

func TestCheckOfAMacvlanNeedsNoDefaultRoute(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", list("lan", plugin("macvlan", leasing(1)))).must("ADD")
	n.Sh("ip route del default; ip -6 route del default")
	p.must("CHECK")
}

func TestCheckPutsBackTheLeaseOfAMacvlan(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", list("lan", plugin("macvlan", leasing(1)))).must("ADD")
	leases := n.Leases("lan")
	n.Sh("rm -r /var/lib/cni/networks")
	nettest.Repaired(t, p.try("CHECK"), "lease")
	equal(t, "the leases", n.Leases("lan"), leases)

	// Another plugin's DEL frees them too, and takes the interface.
	n.Sh("rm -r /var/lib/cni/networks")
	p.Sh("ip link del eth0")
	refused(t, p.try("CHECK"), 999, "eth0")
	equal(t, "the number of leases with no interface", len(n.Leases("lan")), 0)
}
