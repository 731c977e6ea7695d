package agent

import (
	"fmt"
	"sync"
	"testing"
)

func TestOneAllocatorForTheSubnet(t *testing.T) {
	t.Parallel()
	// The subnet has room for 13 pods.
	n := newSite(t, `{"Network": "10.244.0.0/16", "SubnetLen": 28, "EnableIPv6": true, "IPv6Network": "fd00:244::/56", "Backend": {"Type": "host-gw"}}`).node().up("--ip-masq")
	subnets := n.env().Subnets
	plain := conflist("plain", fmt.Sprintf(`{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
		"ipam": {"type": "host-local", "ranges": [[{"subnet": "%s"}], [{"subnet": "%s"}]]}}`, subnets[0], subnets[1]))
	networks := []string{routed, bridged, plain}
	pods := make([]*pod, 13)
	for i := range pods {
		pods[i] = n.newPod(fmt.Sprint("p", i), networks[i%len(networks)])
	}
	// The first is there before the bridge is.
	pods[0].must("ADD")
	var calls sync.WaitGroup
	for _, p := range pods[1:] {
		calls.Go(func() {
			if err := p.run("ADD"); err != nil {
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
			wantEqual(t, "the other holder of "+p.result.Addr(i), holders[p.result.Addr(i)], "")
			holders[p.result.Addr(i)] = p.ID
		}
	}
	for _, other := range pods[2:] {
		pods[0].talksTo(other)
		pods[1].talksTo(other)
	}
	pods[1].talksTo(pods[0])
	for i, network := range networks {
		extra := n.newPod(fmt.Sprint("extra", i), network)
		wantRefusal(t, extra.run("ADD"), 0, "no IP addresses available")
		// What one network frees, the next can have.
		leaving := pods[i+1].must("DEL")
		wantEqual(t, "the address that was freed", extra.must("ADD").addr(), leaving.addr())
		pods[10].talksTo(extra)
	}
}
