package traffic

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// Nodes has the nodes' own addresses, including those of their tunnels.
type Nodes struct {
	addresses map[string][]netip.Addr
	names     map[netip.Addr]string
	// PodRanges has those that are known.
	PodRanges []netip.Prefix
}

// Add takes an address of a node.
func (n *Nodes) Add(node string, address netip.Addr) {
	if n.names == nil {
		n.addresses, n.names = map[string][]netip.Addr{}, map[netip.Addr]string{}
	}
	n.addresses[node], n.names[address] = append(n.addresses[node], address), node
}

// isPodAddress reports whether an address can only be a pod's.
func (n *Nodes) isPodAddress(address netip.Addr) bool {
	return n.names[address] == "" && slices.ContainsFunc(n.PodRanges, func(r netip.Prefix) bool { return r.Contains(address) })
}

// Name gives each end that is a node the name node/NAME, for people to read.
func (n *Nodes) Name(r *agentapi.FlowRecord) {
	for _, end := range []*agentapi.End{&r.From, &r.To} {
		if node := n.names[end.Address]; node != "" && end.Pod == "" && end.Name == "" {
			end.Name = "node/" + node
		}
	}
}
