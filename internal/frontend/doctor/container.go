package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// container is a living attachment, with the means to look inside it.
type container struct {
	*ledger.Record
	// ports are the host ports that the attachment holds now.
	ports []ledger.Mapping
	// ns and inside are nil if the recorded path no longer leads to the container's namespace.
	ns     *kernel.Namespace
	inside *router
	// hostLink is the index of the link by which the host routes to the container. It is zero if the container's
	// interface has no end on the host.
	hostLink int
	bridged  bool
}

func (d *doctor) open(item attach.Item) (*container, error) {
	c := &container{Record: item.Record, ports: item.Ports, ns: d.engine.Namespace(item.Record)}
	if c.ns != nil {
		if err := c.ns.Do(func() (err error) { c.inside, err = newRouter(); return err }); err != nil {
			c.ns.Close()
			return nil, err
		}
	}
	c.hostLink, c.bridged = d.hostLinkOf(c, c.IfName)
	return c, nil
}

func (c *container) close() {
	if c.ns != nil {
		c.inside.close()
		c.ns.Close()
	}
}

// hostLinkOf returns the link on which the host receives what leaves one of a container's interfaces, or zero.
func (d *doctor) hostLinkOf(c *container, ifName string) (index int, bridged bool) {
	for _, record := range append([]*ledger.Record{c.Record}, d.bySandbox[c.Sandbox.ID]...) {
		switch veth := record.Veth(); {
		case record.IfName != ifName:
		case record.Sublink() != nil:
			return 0, false // A device that was moved into the container may be a veth, but the host is not its router.
		case veth != nil && veth.Routed != nil:
			return d.host.index(veth.Host.Name), false
		case veth != nil:
			return d.host.index(veth.Bridge.GatewayLink()), true
		}
	}
	if c.ns == nil {
		return 0, false
	}
	// No record describes the interface, so a third-party plugin made it.
	port, _, _ := link.Peer(c.ns, ifName)
	if port == nil {
		return 0, false
	}
	// If the host has no route on that link, Open vSwitch or eBPF moves the packets, and a route look-up cannot follow
	// them.
	index = cmp.Or(port.Attrs().MasterIndex, port.Attrs().Index)
	if !slices.ContainsFunc(slices.Concat(d.routes.V4, d.routes.V6), func(entry netlink.Route) bool {
		return entry.LinkIndex == index && kernel.Prefix(entry.Dst).Addr().IsGlobalUnicast()
	}) {
		return 0, false
	}
	return index, port.Attrs().MasterIndex != 0
}

// recorded returns the interface as ADD made it. The result is empty if a third-party plugin made the interface.
func (c *container) recorded() ledger.Inside {
	if veth := c.Veth(); veth != nil {
		return veth.Inside
	} else if sub := c.Sublink(); sub != nil {
		return sub.Inside
	}
	return ledger.Inside{}
}

// addresses returns the container's addresses. It leaves out the IPv6 ones if the network's own tuning plugin has
// disabled IPv6.
func (c *container) addresses() []netip.Prefix {
	for _, step := range c.Steps {
		if step.Tuning == nil {
			continue
		}
		for sysctl, value := range step.Tuning.Sysctls {
			if value != "0" && strings.HasSuffix(string(sysctl), "/disable_ipv6") {
				return kernel.OfFamily(c.Addresses(), kernel.IPv4)
			}
		}
	}
	return c.Addresses()
}

// visible reports whether route look-ups inside the container show where its packets go. They do not for a virtual
// machine or a VRF.
func (c *container) visible() bool {
	return c.ns != nil && !c.recorded().Down && !link.BridgedInside(c.ns, c.IfName) &&
		!slices.ContainsFunc(c.Steps, func(step ledger.Step) bool {
			return step.VRF != nil || step.Sublink != nil && step.Sublink.Kind == ledger.Tap
		})
}

// routed reports whether the host is the container's router. On a bridge where the host has no gateway address, it only
// switches frames.
func (c *container) routed() bool {
	return c.hostLink != 0 && (!c.bridged || c.Veth() != nil && len(c.Veth().Bridge.Gateways) > 0)
}

// internal reports whether the container's network is meant to reach nothing beyond the host.
func (c *container) internal() bool {
	return slices.ContainsFunc(c.Firewalls(),
		func(part ledger.Firewall) bool { return part.Isolation != nil && part.Isolation.Closed })
}

// givenRouteTo reports whether ADD gave the container a route to addr.
func (c *container) givenRouteTo(addr netip.Addr) bool {
	return slices.ContainsFunc(c.recorded().Routes, func(given cni.Route) bool {
		return given.Dst.Contains(addr) && ledger.Route{Route: given}.InMainTable()
	})
}

// published returns the ports that lead to one of the container's addresses, with only the mappings that the container
// holds now.
func (c *container) published(addr netip.Addr) (ports ledger.Ports) {
	for _, part := range c.Firewalls() {
		if part.Ports == nil {
			continue
		}
		i := slices.IndexFunc(part.Ports.Targets, func(target ledger.Target) bool { return target.Address.Addr() == addr })
		if i >= 0 {
			ports = *part.Ports
			ports.Targets = part.Ports.Targets[i : i+1]
			ports.Mappings = slices.DeleteFunc(slices.Clone(c.ports),
				func(m ledger.Mapping) bool { return m.HostIP.Is4() != addr.Is4() })
		}
	}
	return ports
}

// conditional reports whether the ports have match conditions, which the doctor cannot evaluate.
func conditional(ports ledger.Ports) bool {
	return slices.ContainsFunc(ports.Targets, func(target ledger.Target) bool { return len(target.Conditions) > 0 })
}
