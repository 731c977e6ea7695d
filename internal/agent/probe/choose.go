package probe

import (
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// sampleSize is how many peers agentapi.SamplePeers pings.
const sampleSize = 8

// Choose returns the names of the routed peers that a request asks to have pinged.
//
// A sample starts with the node whose name follows this one's, so the samples of all nodes leave no node out. The rest of it is
// spread evenly, since nodes with similar names tend to share a rack.
func Choose(op agentapi.Op, self string, peers []agentapi.Peer) map[string]bool {
	var routed []string
	for _, peer := range peers {
		if peer.State == agentapi.Routed && op != agentapi.ListPeers {
			routed = append(routed, peer.Name)
		}
	}
	slices.Sort(routed)
	next, _ := slices.BinarySearch(routed, self)
	count := len(routed)
	if op == agentapi.SamplePeers {
		count = min(count, sampleSize)
	}
	chosen := make(map[string]bool, count)
	for i := range count {
		chosen[routed[(next+i*len(routed)/count)%len(routed)]] = true
	}
	return chosen
}
