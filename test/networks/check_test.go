package networks

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestCheckLetsTheInterfaceDecideOnAThirdPartysFailure(t *testing.T) {
	n := newMixedNode(t)
	p := n.NewPod("p", mixed).Ask(rateLimits).Publish(8080).MustRun("ADD")
	for _, name := range spies {
		beforeCall(n, name, "CHECK", `echo '{"code":999,"msg":"`+name+` is upset"}'; exit 1`)
	}
	// The port's plugin comes after one that fails.
	n.Sh("nft flush ruleset")
	err := p.Run("CHECK")
	for _, name := range spies {
		nettest.Logged(t, err, name+" is upset")
	}
	n.Outside.Reaches("p", nettest.HostV4, 8080)

	n.Sh("rm %s/first", n.BinDir)
	nettest.Logged(t, p.Run("CHECK"), `failed to find plugin "first"`)
	p.Sh("ip addr flush dev net2")
	expect.Refused(t, p.Run("CHECK"), 999, "above is upset", "net2 lacks the address")
}

func TestCheckOfSeveralNetworksWithNoRecord(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", delegating(primary, secondary)).MustRun("ADD")
	n.Sh("truncate -s 9 /var/lib/cni/cleat/attachments/* /run/cleat/attachments/*")
	nettest.Logged(t, p.Run("CHECK"), "no record")
	p.Sh("ip link set eth0 down")
	expect.Refused(t, p.Run("CHECK"), 3, "eth0 is down")
}

func TestCheckOfAMacvlanNeedsNoDefaultRoute(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", list("lan", plugin("macvlan", leasing(1)))).MustRun("ADD")
	n.Sh("ip route del default; ip -6 route del default")
	p.MustRun("CHECK")
}

func TestCheckPutsBackTheLeaseOfAMacvlan(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", list("lan", plugin("macvlan", leasing(1)))).MustRun("ADD")
	leases := n.Leases("lan")
	n.Sh("rm -r /var/lib/cni/networks")
	nettest.Repaired(t, p.Run("CHECK"), "lease")
	expect.Equal(t, "the leases", n.Leases("lan"), leases)

	// Another plugin's DEL frees them too, and takes the interface.
	n.Sh("rm -r /var/lib/cni/networks")
	p.Sh("ip link del eth0")
	expect.Refused(t, p.Run("CHECK"), 999, "eth0")
	expect.Equal(t, "the number of leases with no interface", len(n.Leases("lan")), 0)
}
