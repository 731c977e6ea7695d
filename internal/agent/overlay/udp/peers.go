package udp

import (
	"net/netip"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// peers is the table that the packet path reads while the agent changes it.
type peers struct {
	subnets trie[mesh.TunnelPeer]
	// senders counts the subnets at each address, since a node may hold an old lease too.
	senders trie[int]
}

// route returns the peer that takes packets for dst, or nil.
func (p *peers) route(dst netip.Addr) *mesh.TunnelPeer { return p.subnets.match(dst) }

// knows reports whether sender is a peer's address. Its port is ignored, since NAT may change it.
func (p *peers) knows(sender netip.Addr) bool { return sender.Is4() && p.senders.match(sender) != nil }

func (p *peers) list() []mesh.TunnelPeer { return p.subnets.appendTo(nil) }

func (p *peers) add(remote mesh.TunnelPeer) {
	old := p.subnets.get(remote.Subnet)
	p.count(remote.Endpoint.Addr(), +1)
	p.subnets.set(remote.Subnet, &remote)
	if old != nil {
		p.count(old.Endpoint.Addr(), -1)
	}
}

// remove does nothing if another peer has taken the subnet since.
func (p *peers) remove(remote mesh.TunnelPeer) {
	if old := p.subnets.get(remote.Subnet); old != nil && *old == remote {
		p.subnets.set(remote.Subnet, nil)
		p.count(remote.Endpoint.Addr(), -1)
	}
}

func (p *peers) count(sender netip.Addr, change int) {
	total := &change
	if old := p.senders.match(sender); old != nil {
		*total += *old
	}
	if *total == 0 {
		total = nil
	}
	p.senders.set(kernel.SingleIP(sender), total)
}
