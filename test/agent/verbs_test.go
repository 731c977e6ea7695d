package agent

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// clusterNetworks are the types that allocate from the node's subnet.
var clusterNetworks = map[string]string{
	"cleat":   routed,
	"flannel": bridged,
	"calico":  conflist("k8s-pod-network", `{"type": "calico", "ipam": {"type": "calico-ipam"}}`, `{"type": "portmap", `+capabilities+`}`),
	"multus":  conflist("multi", `{"type": "multus", `+capabilities+`, "delegates": [`+routed+`]}`),
}

func (n *node) status(network string) error {
	_, err := n.Chain("STATUS", network, nettest.Call{})
	return err
}

func TestStatusOutlastsTheAgentAndItsFiles(t *testing.T) {
	each(t, clusterNetworks, func(t *testing.T, network string) {
		n := newSite(t, ipv4(hostGW)).node()
		expect.Refused(t, n.status(network), notAvailable, "cleatd")
		n.up()
		expect.Equal(t, "STATUS", n.status(network), nil)
		n.stop()
		n.Sh("rm -r /run/cleat /run/flannel")
		expect.Equal(t, "STATUS with no agent", n.status(network), nil)
		expect.Refused(t, n.newPod("p", network).Run("ADD"), 11, "cleatd")

		n.Reboot()
		expect.Refused(t, n.status(network), notAvailable, "cleatd")
	})
}

func TestCheckOutlastsTheAgentAndItsFiles(t *testing.T) {
	each(t, clusterNetworks, func(t *testing.T, network string) {
		n := newSite(t, ipv4(hostGW)).node().up("--ip-masq")
		plain, published := n.pod("plain", network), n.pod("published", network, 8080)
		n.stop()

		// The first has no rule of its own, only the node's masquerade.
		n.Sh("nft flush ruleset")
		wantMasquerade(plain.MustRun("CHECK"))
		wantPublished(published.MustRun("CHECK"), 8080)

		n.Sh("rm -r /run/cleat /run/flannel")
		for _, p := range []*nettest.Pod{plain, published} {
			nettest.Logged(t, p.Run("CHECK"), "cleatd")
			wantMasquerade(p)
		}
		// Putting back one pod's rules must not cost the others the node's.
		n.Sh(`nft list maps inet | awk '$1 == "map" {print "flush map inet cleat", $2}' | nft -f -`)
		published.Node.Drifted("published", "lacks")
		nettest.Logged(t, published.Run("CHECK"), "cleatd")
		wantPublished(published, 8080)
		wantMasquerade(plain)

		n.Sh("rm -r /var/lib/cni")
		nettest.Logged(t, plain.Run("CHECK"), "")
		plain.Sh("ip addr flush dev eth0")
		expect.Refused(t, plain.Run("CHECK"), 0, plain.Result.Addr(0))
	})
}
