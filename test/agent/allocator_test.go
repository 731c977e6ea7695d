package agent

import (
	"fmt"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestOneAllocatorForTheSubnet(t *testing.T) {
	t.Parallel()
	// The subnet has room for 13 pods.
	n := newSite(t, `{"Network": "10.244.0.0/16", "SubnetLen": 28, "EnableIPv6": true, "IPv6Network": "fd00:244::/56", "Backend": {"Type": "host-gw"}}`).node().up("--ip-masq")
	subnets := n.env().Subnets
	plain := conflist("plain", fmt.Sprintf(`{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
		"ipam": {"type": "host-local", "ranges": [[{"subnet": "%s"}], [{"subnet": "%s"}]]}}`, subnets[0], subnets[1]))
	networks := []string{routed, bridged, plain}
	pods := make([]*nettest.Pod, 13)
	for i := range pods {
		pods[i] = n.newPod(fmt.Sprint("p", i), networks[i%len(networks)])
	}
	// The first is there before the bridge is.
	pods[0].MustRun("ADD")
	var calls sync.WaitGroup
	for _, p := range pods[1:] {
		calls.Go(func() {
			if err := p.Run("ADD"); err != nil {
				t.Errorf("%s: %v", p.ID, err)
			}
		})
	}
	if calls.Wait(); t.Failed() {
		return
	}
	holders := map[string]string{}
	for _, p := range pods {
		for i := range subnets {
			expect.Equal(t, "the other holder of "+p.Result.Addr(i), holders[p.Result.Addr(i)], "")
			holders[p.Result.Addr(i)] = p.ID
		}
	}
	for _, other := range pods[2:] {
		pods[0].TalksTo(other)
		pods[1].TalksTo(other)
	}
	pods[1].TalksTo(pods[0])
	for i, network := range networks {
		extra := n.newPod(fmt.Sprint("extra", i), network)
		expect.Refused(t, extra.Run("ADD"), 0, "no IP addresses available")
		// What one network frees, the next can have.
		leaving := pods[i+1].MustRun("DEL")
		expect.Equal(t, "the address that was freed", extra.MustRun("ADD").Result.Addr(0), leaving.Result.Addr(0))
		pods[10].TalksTo(extra)
	}
}
