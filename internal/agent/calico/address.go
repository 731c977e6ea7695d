package calico

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// hostAddress is one of the host's addresses, with its subnet's length.
type hostAddress struct {
	netip.Prefix
	// lesser says that it is secondary, temporary or deprecated, and so becomes the node's only by name.
	lesser bool
}

// addressChooser keeps a node on the network that the cluster uses, which on a host with several need not be the kubelet's.
// Routers peer with the address there, and tunnels drop what comes from any other than the published one. It is for one family.
type addressChooser struct {
	// home is the address that the agent has found published. The node returns to it after a link or a lease has been away.
	home netip.Prefix
	// substitutes are the addresses that the node has taken meanwhile.
	substitutes []netip.Addr
}

// choose returns the address that the node should have. registered is the kubelet's, and is the answer if nothing is better.
func (c *addressChooser) choose(published netip.Prefix, registered netip.Addr, assigned []hostAddress, peers []netip.Prefix) netip.Addr {
	// An address with no subnet that has gone once may be a floating one, which the node must not follow around.
	if published.IsValid() && published != c.home && (c.home.IsSingleIP() || !slices.Contains(c.substitutes, published.Addr())) {
		*c = addressChooser{home: published}
	}
	is := func(addr netip.Addr) func(hostAddress) bool {
		return func(one hostAddress) bool { return one.Addr() == addr }
	}
	in := func(subnets ...netip.Prefix) func(hostAddress) bool {
		return func(one hostAddress) bool {
			return slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Masked() == one.Masked() })
		}
	}
	// Each host may have the same address on a bridge of its own.
	free := func(one hostAddress) bool { return !one.lesser && !slices.Contains(peers, one.Prefix) }
	anywhere := func(hostAddress) bool { return true }
	for _, rank := range [][2]func(hostAddress) bool{
		{is(c.home.Addr()), anywhere},
		{is(published.Addr()), in(c.home)}, {is(registered), in(c.home)}, {in(c.home), free},
		{is(published.Addr()), anywhere},
		{is(registered), in(peers...)}, {in(peers...), free},
	} {
		if i := slices.IndexFunc(assigned, func(one hostAddress) bool { return rank[0](one) && rank[1](one) }); i >= 0 {
			return assigned[i].Addr()
		}
	}
	return registered
}

// noteUse is told which address the node has taken in the end.
func (c *addressChooser) noteUse(addr netip.Addr) {
	if c.home.IsValid() && addr != c.home.Addr() && !slices.Contains(c.substitutes, addr) {
		c.substitutes = append(c.substitutes, addr)
	}
}

// peerAddresses returns what the other nodes have published in a family.
func (t *topology) peerAddresses(family kernel.Family) (all []netip.Prefix) {
	for name, peer := range t.Nodes {
		if address := *peer.Address.Of(family); name != t.Self && address.IsValid() {
			all = append(all, address)
		}
	}
	return all
}
