package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall/uplink"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The doctor follows a packet and its reply through each routing decision, by asking the kernel that would make it.

const routingTopic = "routing"

// readRouting reads the host's links, routes and rules, which all the routing checks share.
func (d *doctor) readRouting() error {
	var err error
	if d.bySource, err = uplink.Read(); err != nil {
		return err
	}
	host, err := newRouter()
	if err != nil {
		return err
	}
	for _, family := range kernel.Families {
		if *d.routes.Of(family), err = host.listRoutes(family); err != nil {
			host.close()
			return err
		}
	}
	if d.host != nil {
		d.host.close()
	}
	d.host = host
	d.containerLinks, d.bySandbox = map[int]bool{}, map[kernel.NamespaceID][]*ledger.Record{}
	d.containerAddrs = map[netip.Addr]bool{}
	for _, item := range d.living {
		record := item.Record
		for _, address := range record.Addresses() {
			d.containerAddrs[address.Addr()] = true
		}
		d.bySandbox[record.Sandbox.ID] = append(d.bySandbox[record.Sandbox.ID], record)
		if veth := record.Veth(); veth != nil {
			d.containerLinks[d.host.index(veth.Host.Name)], d.containerLinks[d.host.index(veth.Bridge.GatewayLink())] = true, true
		}
	}
	return nil
}

func (d *doctor) routing() {
	before := len(d.findings)
	clients := kernel.PerFamily[[]client]{V4: d.clients(kernel.IPv4), V6: d.clients(kernel.IPv6)}
	var found causes
	// Attachments that differ from their records have already been reported. They are skipped here, where only the
	// consequences would show.
	unchanged := slices.DeleteFunc(slices.Clone(d.living), func(item attach.Item) bool {
		return d.drifted[item.Record.Tag()] || len(item.Record.Addresses()) == 0
	})
	for _, item := range unchanged {
		c, err := d.open(item)
		if d.failed(routingTopic, err) {
			continue
		}
		for _, address := range c.addresses() {
			d.checkAddress(c, address, *clients.Of(kernel.FamilyOf(address.Addr())), &found)
		}
		found.add(d.checkPortMTU(c), c)
		found.add(checkQdisc(c), c)
		if c.close(); d.lacksRoutingRule[c.Tag()] && !found.hasProblemFor(c) {
			found.add(newCause(Note, routingTopic, "cleat repair",
				"a routing rule that was added after ADD looks in another table before the main one, "+
					"and a route there would cut containers off"), c)
		}
	}
	d.unansweredPorts(&found)
	d.report(found)
	d.subnets()
	d.advertisements()
	if len(d.findings) == before && len(unchanged) > 0 {
		d.add(OK, routingTopic, "", "the kernel routes packets to and from %s", count(len(unchanged), "living attachment"))
	}
}

// checkAddress checks the routing to and from one of a container's addresses.
func (d *doctor) checkAddress(c *container, address netip.Prefix, clients []client, found *causes) {
	addr, visible := address.Addr(), c.visible()
	if visible && found.add(d.checkInside(c, address), c) || c.hostLink == 0 {
		return
	}
	ports, far := c.published(addr), d.host.remoteAddress(kernel.FamilyOf(addr))
	if !c.routed() && len(ports.Mappings) == 0 || found.add(d.checkDelivery(c, address, packet{to: addr}), c) || c.internal() {
		return
	}
	leaves := c.givenRouteTo(far)
	if visible {
		out := c.inside.lookUp(packet{from: addr, to: far})
		leaves = out.uses(c.inside.index(c.IfName)) && (!c.bridged || d.host.has(out.gateway))
	}
	if c.routed() && leaves {
		found.add(d.checkOutbound(c, address, far), c)
	}
	for _, from := range clients {
		bound := slices.ContainsFunc(ports.Mappings, func(m ledger.Mapping) bool { return m.HostIP == from.hostAddr })
		if !slices.ContainsFunc(ports.Mappings, func(m ledger.Mapping) bool {
			return (m.HostIP == from.hostAddr || m.HostIP.IsUnspecified()) && m.Admits(from.addr)
		}) {
			continue
		}
		from.primary = from.primary || bound
		fault := d.checkInbound(c, address, ports, from, visible)
		if fault != nil && fault.Level == Problem && !from.uplink && !from.primary {
			fault.Level = Note // The administrator may not want ports on that link.
		}
		found.add(fault, c)
	}
}

// checkOutbound follows a connection that the container opens. It reports nothing if the host itself has no route out.
func (d *doctor) checkOutbound(c *container, address netip.Prefix, far netip.Addr) *cause {
	request := packet{from: address.Addr(), to: far, input: c.hostLink}
	out := d.host.lookUp(request)
	if out.err != nil && d.host.lookUp(packet{to: far}).err != nil {
		return nil
	} else if fault := d.checkForwarding(request, out); fault != nil {
		return fault
	} else if fault := d.checkDelivery(c, address, packet{from: far, to: address.Addr(), input: out.link}); fault != nil {
		return fault
	}
	return d.checkMTU(c, address.Addr(), far, out)
}

// checkInbound follows a connection to a published port.
func (d *doctor) checkInbound(c *container, address netip.Prefix, ports ledger.Ports, from client, visible bool) *cause {
	addr, name, family := address.Addr(), d.host.name(from.link), kernel.FamilyOf(from.addr)
	// If the host's own services cannot answer this client either, the host is probably meant to be that way.
	own := d.host.lookUp(packet{from: from.hostAddr, to: from.addr})
	if !from.neighbour && d.host.lookUp(packet{from: from.addr, to: from.hostAddr, input: from.link}).err != nil {
		return nil
	} else if from.neighbour && !own.uses(from.link) {
		if !from.primary || own.err != nil || own.table == unix.RT_TABLE_MAIN {
			return nil
		}
		subnet := d.subnetOf(from.hostAddr)
		return newCause(Note, routingTopic,
			fmt.Sprintf("to serve them, allow the local network in the VPN's settings, or run: %s route add throw %s table %d",
				ip(family), subnet, own.table),
			"published ports do not answer clients in %s, nor do the host's own services: replies follow the route %s",
			subnet, d.host.describeRoute(own.entry))
	}
	request := packet{from: from.addr, to: addr, input: from.link}
	reply := packet{from: addr, to: from.addr, input: c.hostLink}
	if marked, ok := d.bySource.At(name, from.hostAddr); ok {
		request.mark, reply.mark = marked.Mark, marked.Mark
	}
	if ports.Masquerades(from.addr) && ports.MarkChain == "" {
		request.mark |= 1 << ports.MarkBit
	}
	if fault := d.checkDelivery(c, address, request); fault != nil {
		return fault
	}
	if visible && !ports.Masquerades(from.addr) {
		var fault *cause
		if reply.input, fault = d.followReply(c, addr, from); fault != nil || reply.input == 0 {
			return fault
		}
	}
	back := d.host.lookUp(reply)
	if !own.uses(from.link) || back.uses(from.link) {
		return nil
	} else if fault := d.checkForwarding(reply, back); fault != nil {
		return fault
	}
	// The reply leaves by the wrong link. Either a routing rule for the containers comes first, or the host's own
	// replies follow a rule that Cleat does not copy.
	level := Problem
	switch rule := d.host.helpedByMark(reply, from.link); {
	case rule != nil && rule.Table != unix.RT_TABLE_MAIN:
		return nil
	case !from.primary, rule != nil:
		level = Note // The uplink may be a standby, and VPNs have such a rule for their own packets.
	}
	return newCause(level, routingTopic, d.routeRepliesBy(from.hostAddr, own.table, back.table),
		"replies to clients of published ports on %s leave by %s, with the address %s, which that network may drop",
		name, d.host.name(back.link), from.hostAddr)
}

// routeRepliesBy returns the advice to add a routing rule that sends replies from source through table, ahead of the
// rule that takes them now.
func (d *doctor) routeRepliesBy(source netip.Addr, table, instead int) string {
	family := kernel.FamilyOf(source)
	priority, _ := d.host.ruleFor(family, instead)
	return fmt.Sprintf("run this at each boot, and run it now followed by `cleat repair`: %s rule add pref %d from %s lookup %d",
		ip(family), max(priority-1, 1), source, table)
}

// checkDelivery checks that the host routes a packet to the container's link.
func (d *doctor) checkDelivery(c *container, address netip.Prefix, p packet) *cause {
	found, family, name := d.host.lookUp(p), kernel.FamilyOf(p.to), d.host.name(c.hostLink)
	subnet := address.Masked()
	switch {
	case found.err != nil && p.input == 0:
		return newCause(Problem, routingTopic,
			fmt.Sprintf("remove the route or rule that refuses them; see `%[1]s route show table all` and `%[1]s rule`",
				ip(family)),
			"the host cannot send to containers in %s: %v", subnet, found.err)
	case found.local:
		return newCause(Problem, routingTopic, "take that address off the host, or out of the network's range",
			"%s is an address of the host too", p.to)
	case found.err != nil && d.host.helpedByMark(p, c.hostLink) != nil:
		return nil // With src_valid_mark, as wg-quick sets it, rp_filter goes by a mark that the firewall restores.
	case found.err != nil, found.link == c.hostLink && !found.gateway.IsValid():
		return d.checkForwarding(p, found)
	}
	if priority, ok := d.host.ruleFor(family, found.table); ok && found.table != unix.RT_TABLE_MAIN {
		return newCause(Problem, routingTopic,
			fmt.Sprintf("run `cleat repair`; if the problem stays, run: %s rule add pref %d to %s lookup main", ip(family),
				max(priority-1, 0), subnet),
			"the routing rule %d sends packets for %s to the route %s, and not to the containers",
			priority, subnet, d.host.describeRoute(found.entry))
	}
	if c.bridged && kernel.Prefix(found.entry.Dst).Bits() < subnet.Bits() {
		return newCause(Problem, routingTopic, "give the bridge an address in that subnet, as isGateway does",
			"the host has no route to %s on %s, so published ports lead nowhere", subnet, name)
	}
	d.reportedRoutes = append(d.reportedRoutes, d.host.describeRoute(found.entry))
	return newCause(Problem, routingTopic,
		fmt.Sprintf("give the network another subnet, or run: %s route del %s", ip(family), d.host.describeRoute(found.entry)),
		"the route %s takes packets that are meant for containers in %s", d.host.describeRoute(found.entry), subnet)
}

// checkForwarding says why the host would not forward a packet, or returns nil if it would.
func (d *doctor) checkForwarding(p packet, found route) *cause {
	if p.input == 0 {
		return nil
	}
	family, name := kernel.FamilyOf(p.to), d.host.name(p.input)
	if sysctl := forwardingOff(family, name); sysctl != "" {
		return newCause(Problem, routingTopic,
			fmt.Sprintf("run `sysctl -w %s=1`, and correct what turned it off, such as a file in /etc/sysctl.d or /etc/systemd/network",
				sysctl),
			"%s forwarding is off for what arrives on %s", family, name)
	} else if found.err == nil {
		return nil
	}
	// The kernel's error is the same for a failed reverse path check and for a blackhole route.
	reverse := packet{from: p.to, to: p.from, input: d.host.lookUp(packet{to: p.to}).link}
	if reversePathFilter(family, name) == 1 &&
		(!d.host.lookUp(packet{to: p.from}).uses(p.input) || !d.host.lookUp(reverse).uses(p.input)) {
		return newCause(Problem, routingTopic,
			fmt.Sprintf("run `sysctl -w %s=2`, and keep that in /etc/sysctl.d", kernel.LinkSysctl("ipv4", name, "rp_filter")),
			"strict rp_filter drops containers' traffic that arrives on %s, since the route back to its source is on another link",
			name)
	}
	return newCause(Problem, routingTopic,
		fmt.Sprintf("remove the route or rule that refuses it; see `%s rule` and `%s`", ip(family), d.host.command(p)),
		"the host refuses to forward containers' %s traffic that arrives on %s: %v", family, name, found.err)
}

// subnetOf returns the subnet of one of the host's addresses.
func (d *doctor) subnetOf(addr netip.Addr) netip.Prefix {
	for _, address := range d.host.addresses {
		if own := kernel.Prefix(address.IPNet); own.Addr() == addr {
			return own.Masked()
		}
	}
	return kernel.SingleIP(addr)
}

// checkMTU compares a container's MTU, which limits the packets that it sends and that its TCP peers send, with the MTU
// of the link by which they leave the host.
func (d *doctor) checkMTU(c *container, addr, far netip.Addr, out route) *cause {
	way := d.host.links[out.link]
	if c.inside == nil || way == nil {
		return nil
	}
	inner := c.inside.lookUp(packet{from: addr, to: far})
	if inner.err != nil || c.inside.links[inner.link] == nil {
		return nil
	}
	size, fits := mtuOf(inner, c.inside.links[inner.link].MTU), mtuOf(out, way.MTU)
	if size <= fits {
		return nil
	}
	// This is only a note, because path MTU discovery or a rule that clamps the MSS may make up for it.
	return newCause(Note, "mtu",
		fmt.Sprintf(`set "mtu": %d on the network and restart its containers, unless the firewall clamps the MSS`, fits),
		"network %s has the MTU %d, and the way out by %s only %d, so large transfers hang wherever ICMP is filtered", c.Network, size, way.Name, fits)
}

// checkPortMTU compares a container's port with its bridge, whose MTU an administrator may have set.
func (d *doctor) checkPortMTU(c *container) *cause {
	if !c.bridged || c.Veth() == nil {
		return nil
	}
	port := d.host.links[d.host.index(c.Veth().Host.Name)]
	if port == nil {
		return nil
	}
	bridge := d.host.links[port.MasterIndex]
	if bridge == nil || port.MTU >= bridge.MTU {
		return nil
	}
	return newCause(Note, "mtu", fmt.Sprintf(`set "mtu": %d on the network and restart its containers`, bridge.MTU),
		"network %s has the MTU %d, and its bridge %s has %d, so larger UDP packets to containers are dropped",
		c.Network, port.MTU, bridge.Name, bridge.MTU)
}

// checkQdisc warns of the pause that an administrator's bridge will have at its first published port.
func checkQdisc(c *container) *cause {
	if !c.bridged || c.Veth() == nil || !shape.PausesAtFirstPort(c.Veth().Bridge.GatewayLink()) {
		return nil
	}
	name := c.Veth().Bridge.GatewayLink()
	return newCause(Note, "kernel", fmt.Sprintf("run `tc qdisc add dev %s clsact` at a quiet moment and whenever you make the bridge, or use Linux 6.6", name),
		"it has no tcx, so the first published port on %s adds a qdisc there, and Linux drops what the bridge sends for about 0.2 ms", name)
}

func mtuOf(found route, ofLink int) int {
	if found.entry.MTU > 0 {
		return min(found.entry.MTU, ofLink)
	}
	return ofLink
}
