package commands

import (
	"fmt"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestLivingLeaseInTheNameOfAnADD(t *testing.T) {
	for ifName, oldFormat := range map[string]bool{"eth0": false, "eth1": true} {
		t.Run(ifName, func(t *testing.T) {
			t.Parallel()
			network := `{"cniVersion": "1.0.0", "name": "web", "plugins": [
				{"type": "bridge", "bridge": "br0", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/28"}}]}`
			n := withReference(t, network, "nft")
			theirs := startPod(n, "theirs")
			if oldFormat {
				n.Sh("printf theirs >/var/lib/cni/networks/web/%s", theirs.Result.Addr(0))
			}
			runCleat(n, 0, "install --replace")
			again := theirs.Call
			again.IfName = ifName
			if _, err := n.Chain("ADD", network, again); (err == nil) != (ifName != "eth0") {
				t.Fatalf("ADD of %s gave the error %v", ifName, err)
			}
			if leases := n.Leases("web"); !slices.Contains(leases, theirs.Result.Addr(0)) {
				t.Errorf("%s is in use, and the leases are %v", theirs.Result.Addr(0), leases)
			}
		})
	}
}

func TestStalePortDoesNotPassOnWithItsAddress(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		for _, id := range []string{"heir", "stale"} {
			n := withReference(t, chain, backend)
			living, stale := startPod(n, "living", 8080), startPod(n, "stale", 80)
			n.Kill(stale.Container)
			runCleat(n, 0, "install --replace")
			n.Sh("rm /var/lib/cni/networks/web/last*")
			successor := startPod(n, id)
			if successor.Result.Addr(0) != stale.Result.Addr(0) {
				t.Fatalf("got %s, want %s again", successor.Result.Addr(0), stale.Result.Addr(0))
			}
			expect.Contains(t, n.Sh("iptables-save -t nat; ip6tables-save -t nat"),
				fmt.Sprintf("!%s:80", stale.Result.Addr(0)), fmt.Sprintf("![%s]:80", stale.Result.Addr(1)))
			n.Serves(living)
		}
	})
}
