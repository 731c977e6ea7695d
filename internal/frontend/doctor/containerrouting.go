package doctor

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// checkInside looks for an address or a route that the container has lost since ADD. A different route to the same
// destination is as good as the recorded one.
func (d *doctor) checkInside(c *container, address netip.Prefix) *cause {
	const fix = "restart the container"
	addr, level := address.Addr(), Problem
	if len(c.recorded().Addresses) == 0 {
		return nil
	} else if len(c.ports) == 0 && d.hasThirdPartyPlugin(c.Network) {
		level = Note
	}
	if inner := c.inside.links[c.inside.index(c.IfName)]; !c.inside.has(addr) {
		return newCause(level, routingTopic, fix, "the container has lost its address %s", addr)
	} else if inner != nil && inner.Flags&net.FlagUp == 0 {
		return newCause(level, routingTopic, fix, "the container's interface is down")
	}
	family := kernel.FamilyOf(addr)
	for _, given := range c.recorded().Routes {
		if kernel.FamilyOf(given.Dst.Addr()) != family || !(ledger.Route{Route: given}).InMainTable() {
			continue
		}
		to, name := given.Dst.Masked().Addr(), "route to "+given.Dst.String()
		if given.Dst.Bits() == 0 {
			to, name = d.host.remoteAddress(family), family.String()+" default route"
		} else if !given.Dst.IsSingleIP() {
			to = to.Next()
		}
		if c.inside.lookUp(packet{from: addr, to: to}).err == nil {
			continue
		}
		via := ""
		if given.Gateway.IsValid() {
			via = " via " + given.Gateway.String()
		}
		return newCause(level, routingTopic,
			fmt.Sprintf("%s, or run in it: %s route add %s%s dev %s", fix, ip(family), given.Dst, via, c.IfName),
			"the container has lost its %s", name)
	}
	if to := address.Masked().Addr().Next(); !address.IsSingleIP() && c.inside.lookUp(packet{from: addr, to: to}).err != nil {
		return newCause(level, routingTopic, fix, "the container has lost its route to %s", address.Masked())
	}
	return nil
}

// hasThirdPartyPlugin reports whether a network has a third-party plugin, which may have changed the container on
// purpose.
func (d *doctor) hasThirdPartyPlugin(network string) bool {
	return slices.ContainsFunc(d.setup.Networks, func(one cniconf.Network) bool {
		return one.Name == network &&
			slices.ContainsFunc(one.Plugins, func(step conflist.Plugin) bool { return !slices.Contains(plugin.Names(), step.Type) })
	})
}

// followReply follows a client's packet into the container, and returns the link on which the host receives the reply.
// The link is zero if it cannot be determined.
func (d *doctor) followReply(c *container, addr netip.Addr, from client) (hostLink int, _ *cause) {
	const moveFix = "run `cleat repair`, which moves them to a network that can answer; if none can, set \"masqAll\": true on portmap"
	if !from.neighbour && d.servesOnlyLAN(c, addr, from.addr, from.hostAddr) {
		return 0, nil
	}
	switch reply := link.ReplyPathTo(from.addr, c.ns, c.IfName, addr); {
	case reply.Obstacle == link.NoRoute:
		return 0, newCause(Problem, routingTopic,
			`give the network a default route, as isDefaultGateway does, or set "masqAll": true on portmap`,
			"the container has no %s route to the clients of its published ports", kernel.FamilyOf(addr))
	case reply.Obstacle == link.FilteredInside:
		return 0, newCause(Problem, routingTopic, moveFix,
			"rp_filter in the container drops the clients of its published ports, since they arrive on %s and its route to them is on %s",
			c.IfName, reply.Interface)
	case reply.Obstacle == link.BypassesHost:
		return 0, newCause(Problem, routingTopic, moveFix,
			"the container answers the clients of its published ports by %s, past the host, which alone can translate the replies",
			reply.Interface)
	case reply.Routed:
		hostLink, _ = d.hostLinkOf(c, reply.Interface)
	}
	return hostLink, nil // A reply that is only bridged depends on br_netfilter, and unansweredPorts covers that case.
}

// servesOnlyLAN reports whether a container's ports are meant only for the host's local network. That is so if the
// container has a route to that network, while its route to a remote client is missing or bypasses the host, as with a
// VPN inside the container.
func (d *doctor) servesOnlyLAN(c *container, addr, far, host netip.Addr) bool {
	out := link.ReplyPathTo(far, c.ns, c.IfName, addr)
	if out.Path != link.NoReply {
		return false
	}
	near := link.ReplyPathTo(host, c.ns, c.IfName, addr)
	if out.Obstacle == link.NoRoute {
		return near.Obstacle != link.NoRoute
	}
	hostLink, _ := d.hostLinkOf(c, out.Interface)
	return hostLink == 0 && out.Interface != c.IfName && near.Interface == c.IfName
}

// unansweredPorts reports the ports that `cleat ps` marks as local only or unreachable, unless their cause has already
// been found.
func (d *doctor) unansweredPorts(found *causes) {
	summaries, err := d.engine.ListAnswering()
	if d.failed(routingTopic, err) {
		return
	}
	for _, one := range summaries {
		switch {
		case one.State != reclaim.Alive || len(one.Unanswered) == 0 || d.drifted[one.Tag] || found.hasProblemFor(one.Record):
		case (&container{Record: one.Record}).internal():
		case one.Unanswered[0].Local:
			found.add(newCause(Problem, routingTopic,
				`run "cleat repair"; if the problem stays, make the host the container's gateway, or set "masqAll": true on portmap`,
				"replies from published ports do not pass the host, which alone can translate them"), one.Record)
		default:
			found.add(newCause(Problem, routingTopic,
				"publish them on a bridge or ptp network, or have clients use the container's own address",
				"published ports lead to an address that the host cannot reach, as on a macvlan"), one.Record)
		}
	}
}
