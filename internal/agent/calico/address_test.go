package calico

import (
	"net/netip"
	"strings"
	"testing"
)

// The kubelet has 10.0.0.1, and the other nodes are in 192.0.2.0/24. One of them has published a bridge's address by mistake.
func TestNodeStaysOnTheClustersNetwork(t *testing.T) {
	const kubelet, home, bridge = "10.0.0.1/24", "192.0.2.1/24", "172.18.0.1/16"
	peers := []netip.Prefix{prefix("192.0.2.2/24"), prefix(bridge)}
	// In each step the host has the kubelet's address and the others, of which one with a "?" is secondary.
	type step struct{ others, want string }
	for name, test := range map[string]struct {
		published string
		steps     []step
	}{
		"a new node":               {"", []step{{bridge + " " + home, home}}},
		"a new node elsewhere":     {"", []step{{bridge + " 192.0.2.9/32", kubelet}}},
		"an administrator's":       {kubelet, []step{{home, kubelet}}},
		"a link that comes back":   {home, []step{{"", kubelet}, {"", kubelet}, {home, home}, {home, home}}},
		"a new lease":              {home, []step{{"", kubelet}, {"192.0.2.9/24? 192.0.2.7/24", "192.0.2.7/24"}, {"192.0.2.6/24 192.0.2.7/24", "192.0.2.7/24"}}},
		"a floating one, at first": {"10.0.0.9/32", []step{{"", kubelet}, {"10.0.0.9/32", kubelet}}},
	} {
		var chooser addressChooser
		published, _ := netip.ParsePrefix(test.published)
		for i, step := range test.steps {
			var assigned []hostAddress
			for text := range strings.FieldsSeq(kubelet + " " + step.others) {
				text, lesser := strings.CutSuffix(text, "?")
				assigned = append(assigned, hostAddress{prefix(text), lesser})
			}
			got := chooser.choose(published, prefix(kubelet).Addr(), assigned, peers)
			if published = prefix(step.want); got != published.Addr() {
				t.Errorf("%s, step %d: got %s, want %s", name, i, got, step.want)
			}
			chooser.noteUse(got)
		}
	}
}
