package firewall

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A kill switch lets new connections out by a tunnel, and not by the uplink. A VPN server's firewall accepts what leaves
// by its tunnel too, but also takes new connections from there, and the host's default route never leads into it.

// vpnMemo names the tunnels that have had a default route since the boot. A kill switch matters most once that is gone.
const vpnMemo = "vpn-links"

// tunnels finds the kill switches of one survey.
type tunnels struct {
	ledger *ledger.Ledger
	kinds  map[string]link.Egress
}

// egress takes a tunnel that has had a default route to have it still.
func (t tunnels) egress(name string) link.Egress {
	if _, known := t.kinds[name]; !known {
		kind, former := link.EgressOf(name), t.recall()
		// A rule for an index has no name once its link is gone.
		if kind >= link.AbsentTunnel && (slices.Contains(former, name) || name == "" && len(former) > 0) {
			kind = link.DefaultTunnel
		}
		t.kinds[name] = kind
	}
	return t.kinds[name]
}

func (t tunnels) recall() (names []string) {
	t.ledger.LoadCache(vpnMemo, &names)
	return names
}

// remember needs the firewall's lock.
func (t tunnels) remember() {
	for name, kind := range t.kinds {
		if kind == link.DefaultTunnel && !slices.Contains(t.recall(), name) {
			t.ledger.StoreCache(vpnMemo, append(t.recall(), name))
		}
	}
}

// confinement returns what a table's kill switches leave open.
func (t tunnels) confinement(table model.Table, forward []string) (found model.Confinement) {
	// ufw's kill switch is in this chain alone. A table that is not iptables' stays shut if its output chain drops.
	const output = "OUTPUT"
	for _, name := range append(slices.Clone(forward), output) {
		if _, drops := table.CatchAll(name); !drops {
			continue
		}
		if one := confinementBy(table.Passages(name), name == output, t.egress); one.Confined {
			found = model.Confinement{Confined: true, Tunnels: append(found.Tunnels, one.Tunnels...)}
		}
	}
	slices.Sort(found.Tunnels)
	found.Tunnels = slices.Compact(found.Tunnels)
	return found
}

// confinementBy judges a chain that drops all but those passages.
func confinementBy(passages []model.Passage, ofHost bool, egress func(name string) link.Egress) (found model.Confinement) {
	var someByUplink, anyByUplink bool
	var entrances []string
	for _, p := range passages {
		byUplink := p.ExceptOut != slices.ContainsFunc(p.Out, func(name string) bool { return egress(name) == link.Uplink })
		// With no link to leave by, a rule for some sources is for another program's containers or guests, and says nothing.
		someByUplink = someByUplink || byUplink && !p.ExceptOut
		anyByUplink = anyByUplink || (byUplink || len(p.Out) == 0) && !p.Source
		entrances = append(entrances, p.In...)
	}
	for _, p := range passages {
		for _, name := range p.Out {
			kind := egress(name)
			if p.ExceptOut {
				found.Confined = found.Confined || kind == link.Uplink && !p.Source && !someByUplink
				continue
			}
			if kind >= link.AbsentTunnel && name != "" {
				found.Tunnels = append(found.Tunnels, name)
			}
			// With no default route to go by, the rules must look like nothing else.
			oneWay := !someByUplink && !slices.Contains(entrances, name)
			found.Confined = found.Confined || kind == link.DefaultTunnel || oneWay && (kind == link.AbsentTunnel || kind == link.Tunnel && !p.Source && !ofHost)
		}
	}
	if !found.Confined || anyByUplink {
		return model.Confinement{}
	}
	return found
}

func (s survey) shapeOf(table model.Table, forward []string) model.Shape {
	found := model.Shape{Paths: map[string]model.Path{}}
	for _, name := range forward {
		found.Paths[name] = table.Path(name)
	}
	if len(forward) > 0 {
		found.Confinement = s.tunnels.confinement(table, forward)
	}
	return found
}

// nativeShape is that of an opening.
func (s survey) nativeShape(one opening) model.Shape {
	return s.shapeOf(s.nft.Tables[one.table], one.chains)
}

// filterShape is that of iptables' filter table.
func (s survey) filterShape(backend ledger.Driver, family kernel.Family) (model.Path, model.Confinement) {
	filter := s.table(backend, family, "filter")
	if _, drops := filter.CatchAll("FORWARD"); !drops {
		return model.Path{}, model.Confinement{}
	}
	found := s.shapeOf(filter, []string{"FORWARD"})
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
}

// KillSwitches returns them in a fixed order.
func (v View) KillSwitches() (all []KillSwitch) {
	s := v.survey
	add := func(name string, found model.Confinement) {
		if found.Confined {
			certain := slices.ContainsFunc(found.Tunnels, func(name string) bool { return s.tunnels.egress(name) == link.DefaultTunnel })
			all = append(all, KillSwitch{name, cmp.Or(strings.Join(found.Tunnels, ", "), "links other than the uplink"), certain})
		}
	}
	for _, one := range s.openings() {
		add(fmt.Sprintf("nftables table %s", one.table), s.nativeShape(one).Confinement)
	}
	for _, place := range v.IPTables {
		if _, found := s.filterShape(place.Driver, place.Family); !s.native(place.Driver, place.Family) {
			add(place.String(), found)
		}
	}
	return all
}
