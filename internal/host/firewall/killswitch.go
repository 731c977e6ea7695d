package firewall

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A VPN's kill switch lets new connections out by a tunnel, and not by the uplink. A VPN server's firewall accepts what
// leaves by its tunnel too, but also takes new connections from there, and the host's default route never leads into it.

// vpnCache names the tunnels that have had a default route since the boot. A kill switch matters most once that is gone.
const vpnCache = "vpn-links"

// tunnels classifies links and marks, to find the kill switches in one snapshot.
type tunnels struct {
	ledger *ledger.Ledger
	kinds  map[string]link.Egress
	// byMark has the tunnel that the host routes each packet mark into, for the marks that were looked up.
	byMark map[uint32]string
	// denied caches outputDenials.
	denied map[kernel.Family]model.Confinement
}

// marksCache holds the tunnel that each mark has led into since the boot.
const marksCache = "vpn-marks"

func newTunnels(book *ledger.Ledger) tunnels {
	return tunnels{book, map[string]link.Egress{}, map[uint32]string{}, map[kernel.Family]model.Confinement{}}
}

// tunnelFor returns the tunnel that packets enter, or once entered, only because they have a mark. It returns "" if there is none.
func (t tunnels) tunnelFor(mark uint32) string {
	for _, family := range kernel.Families {
		marked, _ := link.DefaultRoute(family, netip.Addr{}, mark)
		unmarked, _ := link.DefaultRoute(family, netip.Addr{}, 0)
		if len(marked) > 0 && !slices.Contains(unmarked, marked[0]) && t.egress(marked[0]) >= link.Tunnel {
			t.kinds[marked[0]], t.byMark[mark] = link.DefaultTunnel, marked[0]
			return marked[0]
		}
	}
	return t.formerMarks()[mark]
}

func (t tunnels) formerMarks() map[uint32]string {
	tunnels := map[uint32]string{}
	t.ledger.LoadCache(marksCache, &tunnels)
	return tunnels
}

// accepts returns the scopes that let packets through, in terms of links alone. One for a mark counts only if it leads into a
// tunnel: any other is for some program's own packets.
func (t tunnels) accepts(scopes []model.Scope) (plain []model.Scope) {
	for _, p := range scopes {
		if p.Denies {
			continue
		}
		if p.Mark != nil {
			if p.Mark.Negated || p.ExceptOut || p.Mapped {
				continue
			}
			if len(p.Out) == 0 {
				p.Out = strings.Fields(t.tunnelFor(p.Mark.Value))
			}
			if len(p.Out) == 0 || slices.ContainsFunc(p.Out, func(name string) bool { return t.egress(name) < link.AbsentTunnel }) {
				continue
			}
			p.Source = true
		}
		plain = append(plain, p)
	}
	return plain
}

// byDenial judges an output chain by its denials, such as the one in wg-quick's manual:
// reject what neither leaves by the tunnel nor has the mark of the VPN's own packets.
func (t tunnels) byDenial(scopes []model.Scope) model.Confinement {
	for i, denial := range scopes {
		if !denial.Denies || denial.Source || denial.Mark != nil && !denial.Mark.Negated {
			continue
		}
		allowed := t.accepts(scopes[:i])
		switch {
		case denial.ExceptOut:
			allowed = append(allowed, model.Scope{Out: denial.Out})
		case len(denial.Out) > 0:
			// A denial for an uplink may only keep traffic off a metered link, unless a VPN has had the default route.
			if !slices.ContainsFunc(denial.Out, func(name string) bool { return t.egress(name) == link.Uplink }) {
				continue
			}
			if tunnels := t.defaultTunnels(); len(tunnels) > 0 {
				allowed = append(allowed, model.Scope{Out: tunnels})
			} else {
				continue
			}
		}
		// A denial that names neither a mark nor a tunnel is only an outbound filter's final drop, and needs the same evidence.
		if found := confinementBy(allowed, !t.namesVPN(denial), t.egress); found.Confined {
			return found
		}
	}
	return model.Confinement{}
}

// namesVPN reports whether a denial spares a mark or a tunnel.
func (t tunnels) namesVPN(denial model.Scope) bool {
	return denial.Mark != nil || slices.ContainsFunc(denial.Out, func(name string) bool { return t.egress(name) >= link.AbsentTunnel })
}

// defaultTunnels returns the tunnels that have the host's default route, or have had it since the boot.
func (t tunnels) defaultTunnels() []string {
	names := t.formerTunnels()
	for _, family := range kernel.Families {
		links, _ := link.DefaultRoute(family, netip.Addr{}, 0)
		names = append(names, links...)
	}
	return slices.DeleteFunc(names, func(name string) bool { return t.egress(name) != link.DefaultTunnel })
}

// outputDenials returns what the denials in any table's output chains leave open to the host itself.
// A VPN's script writes them with its own tool, which need not be that of the table with the final drop.
func (s snapshot) outputDenials(family kernel.Family) model.Confinement {
	found, known := s.tunnels.denied[family]
	if known {
		return found
	}
	for _, chain := range s.outputChains(family) {
		found = found.With(s.tunnels.unlessOrdinary(s.tunnels.byDenial(chain.table.Scopes(chain.name)), chain.table, chain.name, family))
	}
	s.tunnels.denied[family] = found
	return found
}

// egress classifies a link. A tunnel that has had a default route since the boot counts as still having it.
func (t tunnels) egress(name string) link.Egress {
	if _, known := t.kinds[name]; !known {
		kind, former := link.EgressOf(name), t.formerTunnels()
		// A rule that matches a link by its index has an empty name here once that link is gone.
		if kind >= link.AbsentTunnel && (slices.Contains(former, name) || name == "" && len(former) > 0) {
			kind = link.DefaultTunnel
		}
		t.kinds[name] = kind
	}
	return t.kinds[name]
}

func (t tunnels) formerTunnels() (names []string) {
	t.ledger.LoadCache(vpnCache, &names)
	return names
}

// store caches the tunnels and marks that were found, for later calls. The caller holds the firewall's lock.
func (t tunnels) store() {
	if len(t.byMark) > 0 {
		former := t.formerMarks()
		all := maps.Clone(former)
		if maps.Copy(all, t.byMark); !maps.Equal(all, former) {
			t.ledger.StoreCache(marksCache, all)
		}
	}
	for name, kind := range t.kinds {
		if kind == link.DefaultTunnel && !slices.Contains(t.formerTunnels(), name) {
			t.ledger.StoreCache(vpnCache, append(t.formerTunnels(), name))
		}
	}
}

// confinement returns what a table's kill switches leave open.
func (t tunnels) confinement(table model.Table, forward []string, family kernel.Family) (found model.Confinement) {
	// ufw's kill switch is in this chain alone. A table that is not iptables' stays shut if its output chain drops.
	const output = "OUTPUT"
	for _, name := range append(slices.Clone(forward), output) {
		if _, drops := table.CatchAll(name); !drops {
			continue
		}
		one := confinementBy(t.accepts(table.Scopes(name)), name == output, t.egress)
		if name == output {
			one = t.unlessOrdinary(one, table, name, family)
		}
		found = found.With(one)
	}
	return found
}

// confinementBy decides whether a chain is a kill switch, given that it drops all new connections but those in the scopes.
func confinementBy(scopes []model.Scope, ofHost bool, egress func(name string) link.Egress) (found model.Confinement) {
	var someByUplink, anyByUplink bool
	var entrances []string
	for _, p := range scopes {
		byUplink := p.ExceptOut != slices.ContainsFunc(p.Out, func(name string) bool { return egress(name) == link.Uplink })
		// A rule that names some sources and no outgoing link is for another program's containers or virtual machines, and is
		// ignored.
		someByUplink = someByUplink || byUplink && !p.ExceptOut
		anyByUplink = anyByUplink || (byUplink || len(p.Out) == 0) && !p.Source
		entrances = append(entrances, p.In...)
	}
	for _, p := range scopes {
		for _, name := range p.Out {
			kind := egress(name)
			if p.ExceptOut {
				found.Confined = found.Confined || kind == link.Uplink && !p.Source && !someByUplink
				continue
			}
			if kind >= link.AbsentTunnel && name != "" {
				found.Tunnels = append(found.Tunnels, name)
			}
			// If the tunnel has never had a default route, the rules count only if they cannot be a VPN server's or a
			// router's.
			oneWay := !someByUplink && !slices.Contains(entrances, name)
			found.Confined = found.Confined || kind == link.DefaultTunnel ||
				oneWay && (kind == link.AbsentTunnel || kind == link.Tunnel && !p.Source && !ofHost)
		}
	}
	if !found.Confined || anyByUplink {
		return model.Confinement{}
	}
	return found
}

func (s snapshot) shapeOf(table model.Table, forward []string, families ...kernel.Family) model.Shape {
	found := model.Shape{Paths: map[string]model.Path{}}
	for _, name := range forward {
		found.Paths[name] = table.Path(name)
	}
	if len(forward) > 0 {
		for _, family := range families {
			found.Confinement = found.With(s.tunnels.confinement(table, forward, family)).With(s.outputDenials(family))
		}
	}
	return found
}

// nativeShape says how containers' traffic is let through another program's nftables table.
func (s snapshot) nativeShape(one opening) model.Shape {
	return s.shapeOf(s.nft.Tables[one.table], one.chains, one.table.Families()...)
}

// filterShape says how containers' traffic is let through iptables' filter table.
func (s snapshot) filterShape(backend ledger.Driver, family kernel.Family) (model.Path, model.Confinement) {
	filter := s.table(backend, family, "filter")
	if _, drops := filter.CatchAll("FORWARD"); !drops {
		return model.Path{}, model.Confinement{}
	}
	found := s.shapeOf(filter, []string{"FORWARD"}, family)
	// Firewalls such as ufw empty their own chains at will, so the accept leaves FORWARD only if it must.
	if path := found.Paths["FORWARD"]; path.Nested {
		return path, found.Confinement
	}
	return model.Path{}, found.Confinement
}

// KillSwitch is a table that Cleat opens only toward a VPN.
type KillSwitch struct {
	Name string
	// Links names the tunnels for the operator.
	Links string
	// Certain says that one of them has had the default route.
	Certain bool
	// families are those whose packets pass through the table.
	families []kernel.Family
}

// KillSwitches returns all such tables, in a fixed order.
func (v View) KillSwitches() []KillSwitch { return v.snapshot.forwardSwitches() }

func (s snapshot) forwardSwitches() (all []KillSwitch) {
	add := func(name string, found model.Confinement, families ...kernel.Family) {
		if found.Confined {
			all = append(all, s.tunnels.describe(name, found.Tunnels, families...))
		}
	}
	for _, one := range s.openings() {
		add(fmt.Sprintf("nftables table %s", one.table), s.nativeShape(one).Confinement, one.table.Families()...)
	}
	for _, driver := range iptablesBackends {
		for _, family := range kernel.Families {
			if _, found := s.filterShape(driver, family); !s.native(driver, family) {
				add(IPTables{Driver: driver, Family: family}.String(), found, family)
			}
		}
	}
	return all
}

func (t tunnels) describe(name string, links []string, families ...kernel.Family) KillSwitch {
	return KillSwitch{name, cmp.Or(strings.Join(links, ", "), "links other than the uplink"), t.includeDefault(links), families}
}

// includeDefault reports whether one of the links is a tunnel that has had the default route.
func (t tunnels) includeDefault(links []string) bool {
	return slices.ContainsFunc(links, func(name string) bool { return t.egress(name) == link.DefaultTunnel })
}

// deniesForwarding reports whether a forward chain has a denial like that of a kill switch.
func (s snapshot) deniesForwarding(family kernel.Family) bool {
	denies := func(table model.Table, name string) bool { return s.tunnels.byDenial(table.Scopes(name)).Confined }
	for id, names := range s.nft.Forward {
		if slices.Contains(id.Families(), family) &&
			slices.ContainsFunc(names, func(name string) bool { return denies(s.nft.Tables[id], name) }) {
			return true
		}
	}
	return denies(s.legacy[family]["filter"], "FORWARD")
}
