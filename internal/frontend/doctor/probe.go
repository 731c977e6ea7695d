package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/frontend/doctor/trace"
	"github.com/cleatnet/cleat/internal/ledger"
)

const probeTopic = "probe"

// Probe is the part of a finding that says what became of real packets.
type Probe struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID,omitempty"`
	Step        Step   `json:"step"`
	From        string `json:"from,omitempty"`
	To          string `json:"to,omitempty"`
	// Result is "passed", "stopped" or "skipped".
	Result    string `json:"result"`
	StoppedAt Place  `json:"stoppedAt,omitempty"`
}

const passed, stopped, skipped = "passed", "stopped", "skipped"

// Step names one exchange of packets.
type Step string

// The steps, in their order.
const (
	StepAttach         Step = "attach"
	StepGateway        Step = "gateway"
	StepFromHost       Step = "from-host"
	StepPortFromHost   Step = "port-from-host"
	StepPortOnLoopback Step = "port-on-loopback"
	StepPortForwarded  Step = "port-forwarded"
	StepOutside        Step = "outside"
	StepFullSize       Step = "outside-full-size"
)

// exchange is one step of a probe. It has either the request to send, or the reason why the step is skipped.
type exchange struct {
	step Step
	trace.Request
	what, skip string
}

// ProbeNetworks sends real packets to and from one container on each network. An outside address with no port is
// pinged. If ctx ends, it returns what it has found until then.
func ProbeNetworks(ctx context.Context, engine *attach.Engine, setup cniconf.Setup, outside []netip.AddrPort) []Finding {
	d := &doctor{engine: engine, setup: setup}
	living, err := d.listLiving()
	if d.failed(probeTopic, err) {
		return d.findings
	}
	defer func() { d.host.close() }()
	byNetwork := map[string][]attach.Item{}
	for _, network := range setup.Networks {
		if network.Plugins[0].Type != "loopback" && !network.IsMultus() {
			byNetwork[network.Name] = nil
		}
	}
	for _, item := range living {
		byNetwork[item.Network] = append(byNetwork[item.Network], item)
	}
	for _, network := range slices.Sorted(maps.Keys(byNetwork)) {
		if ctx.Err() != nil {
			break
		} else if items := byNetwork[network]; len(items) == 0 {
			d.probeIdle(ctx, network, outside)
		} else {
			d.probeOneOf(ctx, items, outside)
		}
	}
	if len(byNetwork) == 0 {
		d.add(Note, probeTopic, "start a container, or name the runtime's networks with --conf-dir", "there is no network to probe")
	}
	return d.findings
}

// listLiving reads the living attachments and the host's routing state again.
func (d *doctor) listLiving() ([]attach.Item, error) {
	summaries, err := d.engine.List()
	if err != nil {
		return nil, err
	}
	d.living = nil
	for _, summary := range summaries {
		if summary.State == reclaim.Alive {
			d.living = append(d.living, attach.Item{Record: summary.Record, Network: summary.Network, Ports: summary.Ports})
		}
	}
	return slices.Clone(d.living), d.readRouting()
}

// probeOneOf probes one of a network's containers. It prefers one that publishes a TCP port.
func (d *doctor) probeOneOf(ctx context.Context, items []attach.Item, outside []netip.AddrPort) {
	rank := func(item attach.Item) int {
		if slices.ContainsFunc(item.Ports, func(m ledger.Mapping) bool { return m.Protocol == ledger.TCP }) {
			return 0
		}
		return 1
	}
	slices.SortStableFunc(items, func(a, b attach.Item) int { return cmp.Compare(rank(a), rank(b)) })
	for _, item := range items {
		c, err := d.open(item)
		if d.failed(probeTopic, err) {
			return
		}
		usable := c.visible() && len(c.addresses()) > 0
		if usable {
			d.probe(ctx, c, outside)
		}
		if c.close(); usable {
			return
		}
	}
	d.skipNetwork(items[0].Network, "test it from inside one of them",
		"none of its containers has an address in a namespace that the doctor can send from")
}

func (d *doctor) skipNetwork(network, fix, why string) {
	d.findings = append(d.findings, Finding{
		Level: Note, Topic: probeTopic, Message: fmt.Sprintf("network %s was not probed: %s", network, why), Fix: fix,
		Probe: &Probe{Network: network, Step: StepAttach, Result: skipped},
	})
}

// probe runs all of a container's exchanges in parallel, because each one that fails has to time out.
func (d *doctor) probe(ctx context.Context, c *container, outside []netip.AddrPort) {
	var exchanges []exchange
	for _, address := range c.addresses() {
		exchanges = append(exchanges, d.plan(c, address.Addr(), outside)...)
	}
	results, errs := make([]trace.Result, len(exchanges)), make([]error, len(exchanges))
	var running sync.WaitGroup
	for i, one := range exchanges {
		if one.skip == "" {
			running.Go(func() { results[i], errs[i] = trace.Run(ctx, c.ns, one.Request) })
		}
	}
	running.Wait()
	for i, one := range exchanges {
		if errors.Is(errs[i], trace.ErrNoClient) {
			one.skip = errs[i].Error()
		} else if errs[i] != nil && ctx.Err() != nil {
			continue
		}
		// The result for large packets is left out if small packets were not answered either.
		if one.step != StepFullSize || results[i-1].Answered {
			d.findings = append(d.findings, d.probeFinding(c, one, results[i], errs[i]))
		}
	}
}

// plan returns the exchanges for one of a container's addresses.
func (d *doctor) plan(c *container, addr netip.Addr, outside []netip.AddrPort) (exchanges []exchange) {
	ping := func(origin trace.Origin, from, to netip.Addr) trace.Request {
		return trace.Request{Origin: origin, From: from, To: netip.AddrPortFrom(to, 0)}
	}
	if gateway := d.gatewayOf(c, addr); gateway.IsValid() {
		exchanges = append(exchanges,
			exchange{step: StepGateway, Request: ping(trace.Container, addr, gateway),
				what: "a ping to its gateway " + gateway.WithZone("").String()})
	}
	if source := d.hostAddress(c, addr); c.routed() && source.IsValid() {
		exchanges = append(exchanges,
			exchange{step: StepFromHost, Request: ping(trace.Host, source, addr), what: "a ping from the host to " + addr.String()})
	}
	exchanges = append(exchanges, d.planPorts(c, addr)...)
	inner := c.inside.index(c.IfName)
	for _, to := range outside {
		if to.Addr().Is4() != addr.Is4() {
			continue
		}
		one := exchange{step: StepOutside, Request: trace.Request{Origin: trace.Container, From: addr, To: to},
			what: "a connection to " + to.String()}
		if to.Port() == 0 {
			one.what = "a ping to " + to.Addr().String()
		}
		switch out := c.inside.lookUp(packet{from: addr, to: to.Addr()}); {
		case c.internal():
			one.skip = "the network is internal"
		case out.err == nil && !out.uses(inner), out.err != nil && c.inside.has(addr) && !c.givenRouteTo(to.Addr()):
			one.skip = "the network has no route there"
		}
		if exchanges = append(exchanges, one); to.Port() == 0 && one.skip == "" && c.inside.links[inner] != nil {
			one.step, one.Size = StepFullSize, min(c.inside.links[inner].MTU, 65535)
			one.what = fmt.Sprintf("a ping of %d bytes to %s", one.Size, to.Addr())
			exchanges = append(exchanges, one)
		}
	}
	return exchanges
}

// gatewayOf returns a gateway of the container's interface that can be pinged, or the zero Addr if there is none.
func (d *doctor) gatewayOf(c *container, addr netip.Addr) netip.Addr {
	var candidates []netip.Addr
	inner := c.inside.index(c.IfName)
	if out := c.inside.lookUp(packet{from: addr, to: d.host.remoteAddress(kernel.FamilyOf(addr))}); out.uses(inner) {
		candidates = append(candidates, out.gateway)
	}
	for _, given := range c.recorded().Routes {
		candidates = append(candidates, given.Gateway)
	}
	for _, gateway := range cmp.Or(c.Veth(), new(ledger.Veth)).Bridge.Gateways {
		candidates = append(candidates, gateway.Addr())
	}
	for _, gateway := range candidates {
		switch {
		case !gateway.IsValid() || gateway.IsUnspecified() || gateway.Is4() != addr.Is4():
		case !gateway.IsLinkLocalUnicast():
			return gateway
		// The host only answers ARP for a link-local IPv4 gateway, and would forward a ping to it.
		case gateway.Is6():
			return gateway.WithZone(fmt.Sprint(inner))
		}
	}
	return netip.Addr{}
}

// hostAddress returns the source address that the host uses for packets to the container.
func (d *doctor) hostAddress(c *container, addr netip.Addr) netip.Addr {
	for _, address := range d.host.addresses {
		if own := kernel.Prefix(address.IPNet); address.LinkIndex == c.hostLink && own.Contains(addr) {
			return own.Addr()
		}
	}
	if source := d.host.lookUp(packet{to: addr}).source; source.IsGlobalUnicast() {
		return source
	}
	return netip.Addr{}
}

// simulatedClients are the source addresses of the client that a TUN device simulates. RFC 5737 and RFC 3849 reserve
// them, so no real client has them.
var simulatedClients = kernel.PerFamily[netip.Addr]{
	V4: netip.MustParseAddr("203.0.113.199"),
	V6: netip.MustParseAddr("2001:db8:c1ea::199"),
}

// planPorts returns the exchanges for the first published TCP port that leads to addr.
func (d *doctor) planPorts(c *container, addr netip.Addr) (exchanges []exchange) {
	ports, family := c.published(addr), kernel.FamilyOf(addr)
	i := slices.IndexFunc(ports.Mappings, func(m ledger.Mapping) bool { return m.Protocol == ledger.TCP })
	switch {
	case len(ports.Mappings) == 0:
		return nil
	case i < 0:
		return []exchange{{step: StepPortFromHost, what: "the published port " + ports.Mappings[0].String(),
			skip: "only TCP can be tried without sending the container's program anything"}}
	case conditional(ports):
		return []exchange{{step: StepPortFromHost, what: "the published port " + ports.Mappings[i].String(),
			skip: "it has conditions, which a probe may not meet"}}
	}
	mapping := ports.Mappings[i]
	add := func(step Step, origin trace.Origin, from, host netip.Addr, whence string) {
		to := netip.AddrPortFrom(host, mapping.HostPort)
		one := exchange{step: step, Request: trace.Request{Origin: origin, From: from, To: to},
			what: fmt.Sprintf("a connection from %s to the published port %s", whence, to)}
		switch {
		case !mapping.Admits(from):
			one.skip = "allowedSources does not admit " + from.String()
		case origin != trace.Client:
		case c.internal():
			one.skip = "the network is internal"
		case ports.SNAT != ledger.SNATAll && !c.givenRouteTo(from) && c.inside.lookUp(packet{from: addr, to: from}).err != nil:
			one.skip = "the network has no default route"
		case ports.SNAT != ledger.SNATAll && d.servesOnlyLAN(c, addr, from, host):
			one.skip = "the container answers only the local network by this interface"
		case d.host.has(from) || kernel.Prefix(d.host.lookUp(packet{to: from}).entry.Dst).Bits() > maxDefaultRouteBits:
			one.skip = fmt.Sprintf("the host has a route to %s, which would be the client's address", from)
		}
		exchanges = append(exchanges, one)
	}
	host := mapping.HostIP
	if host.IsUnspecified() {
		host = d.hostAddress(c, addr)
		clients := d.clients(family)
		if j := slices.IndexFunc(clients, func(one client) bool { return one.primary }); j >= 0 {
			host = clients[j].hostAddr
		}
	}
	// A floating address may be on another host just now, and must not be probed there.
	here := host.IsValid() && !host.IsLoopback() && d.host.lookUp(packet{to: host}).local
	if here {
		add(StepPortFromHost, trace.Host, host, host, "the host")
	}
	if family == kernel.IPv4 && ports.Localnet != "" && (mapping.HostIP.IsUnspecified() || mapping.HostIP.IsLoopback()) {
		loopback := netip.MustParseAddr("127.0.0.1")
		to := loopback
		if mapping.HostIP.IsLoopback() {
			to = mapping.HostIP
		}
		add(StepPortOnLoopback, trace.Host, loopback, to, "the host")
	}
	if here {
		add(StepPortForwarded, trace.Client, *simulatedClients.Of(family), host, "another link")
	}
	if len(exchanges) == 0 {
		return []exchange{{step: StepPortFromHost, what: "the published port " + mapping.String(),
			skip: "the host has no address at which to try it"}}
	}
	return exchanges
}
