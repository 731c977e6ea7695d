package traffic

import (
	"net/netip"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// Nodes has the nodes' own addresses, including those of their tunnels.
type Nodes struct {
	addresses map[string][]netip.Addr
	names     map[netip.Addr]string
}

// Add takes an address of a node.
func (n *Nodes) Add(node string, address netip.Addr) {
	if n.names == nil {
		n.addresses, n.names = map[string][]netip.Addr{}, map[netip.Addr]string{}
	}
	n.addresses[node], n.names[address] = append(n.addresses[node], address), node
}

// Name gives each end that is a node the name node/NAME, for people to read.
func (n *Nodes) Name(r *agentapi.FlowRecord) {
	for _, end := range []*agentapi.End{&r.From, &r.To} {
		if node := n.names[end.Address]; node != "" && end.Pod == "" && end.Name == "" {
			end.Name = "node/" + node
		}
	}
}
