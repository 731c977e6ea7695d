package recovery

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Two networks lease from the node's subnet while a cluster changes its configuration.
func TestClearedLeasesOfAnotherNetworkOnTheNodesSubnet(t *testing.T) {
	t.Parallel()
	for _, cleared := range []string{"old", "*"} {
		t.Run(cleared, func(t *testing.T) {
			t.Parallel()
			host := nettest.NewHost(t, nettest.Plugins)
			host.Sh(`mkdir /run/flannel; printf 'FLANNEL_NETWORK=10.0.0.0/8\nFLANNEL_SUBNET=10.1.0.1/29\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n' >/run/flannel/subnet.env`)
			network := func(name string) string {
				return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [{"type": "flannel"}]}`, name)
			}
			holders := map[string]string{}
			add := func(name, id string) {
				address := host.Add(network(name), host.NewContainer(id).Call()).IPs[0].Address.String()
				if holders[address] != "" {
					t.Fatalf("%s was given %s, which %s has", id, address, holders[address])
				}
				holders[address] = id
			}
			// The subnet has room for five.
			add("old", "a")
			add("new", "b")
			add("old", "c")
			host.Sh("rm -r %s/networks/%s", stateDir, cleared)
			add("new", "d")
			add("new", "e")
			if _, err := host.Chain("ADD", network("new"), host.NewContainer("f").Call()); !refused(err, cni.TryAgainLater) {
				t.Errorf("an ADD in a full subnet: got %v, want code %d", err, cni.TryAgainLater)
			}
		})
	}
}
