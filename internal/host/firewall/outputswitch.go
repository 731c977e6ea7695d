package firewall

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// An output chain never sees a container's packets. Yet those that Cleat masquerades leave with the host's address, which is
// what a kill switch is there to hide. So where no chain stops forwarded traffic, Cleat copies the kill switch for them.

// outputChain is another program's chain that filters what the host itself sends.
type outputChain struct {
	table model.Table
	// place names the table for the operator.
	name, place string
	// forward are the same table's chains on the forward hook.
	forward []string
}

// outputChains returns those of a family that can drop anything, in a fixed order.
func (s snapshot) outputChains(family kernel.Family) []outputChain {
	legacy := IPTables{Driver: ledger.IPTablesLegacy, Family: family}
	all := []outputChain{{s.legacy[family]["filter"], "OUTPUT", legacy.String(), []string{"FORWARD"}}}
	ids := slices.SortedFunc(maps.Keys(s.nft.Output), func(a, b nft.TableID) int { return strings.Compare(a.String(), b.String()) })
	for _, id := range ids {
		if !slices.Contains(id.Families(), family) || id == nft.Own || id.IsPolicy() || isVPNTable(id) || id == firewalldReloadTable {
			continue
		}
		for _, name := range slices.Sorted(slices.Values(s.nft.Output[id])) {
			all = append(all, outputChain{s.nft.Tables[id], name, fmt.Sprintf("nftables table %s", id), s.nft.Forward[id]})
		}
	}
	return slices.DeleteFunc(all, func(c outputChain) bool {
		chain := c.table[c.name]
		return chain == nil || !chain.MayMark || chain.Uses == 0
	})
}

// outputSwitch is a kill switch in an output chain, for a family whose forwarded traffic nothing stops.
type outputSwitch struct {
	place   string
	tunnels []string
	copied  model.KillSwitch
}

// outputSwitch returns the zero value if the family has none.
func (s snapshot) outputSwitch(family kernel.Family) outputSwitch {
	for _, chain := range s.outputChains(family) {
		if found := s.tunnels.judgeOutput(chain, family); found.copied != nil {
			covers := func(one KillSwitch) bool { return slices.Contains(one.families, family) }
			if slices.ContainsFunc(s.forwardSwitches(), covers) || s.deniesForwarding(family) {
				break
			}
			return found
		}
	}
	return outputSwitch{}
}

// judgeOutput reads a chain's addresses and ports only once its links and marks are those of a kill switch.
func (t tunnels) judgeOutput(c outputChain, family kernel.Family) outputSwitch {
	// A long list of banned addresses must not slow every call on a host that has no VPN.
	if c.table[c.name].IsLong() && len(t.defaultTunnels()) == 0 {
		return outputSwitch{}
	}
	drops := func(name string) bool { _, drops := c.table.CatchAll(name); return drops }
	scopes := c.table.Scopes(c.name)
	found := t.byDenial(scopes)
	if !found.Confined && drops(c.name) && !slices.ContainsFunc(c.forward, drops) {
		found = confinementBy(t.accepts(scopes), true, t.egress)
	}
	if found.Confined && len(found.Tunnels) == 0 {
		found.Tunnels = t.defaultTunnels()
	}
	if found = (model.Confinement{}).With(found); len(found.Tunnels) == 0 {
		return outputSwitch{}
	}
	filter := t.outputFilter(c.table, c.name, family)
	if len(filter.Denials) == 0 || t.isOrdinary(filter) {
		return outputSwitch{}
	}
	return outputSwitch{c.place, found.Tunnels, model.NewKillSwitch(family, found.Tunnels, filter.Exceptions)}
}

// outputFilter reads an output chain. Masquerade gives a packet the address of its outgoing link, so an exception for an
// uplink's addresses is also one for whatever leaves by that uplink.
func (t tunnels) outputFilter(table model.Table, name string, family kernel.Family) model.OutputFilter {
	filter := table.OutputFilter(name, family)
	var all []model.Exception
	links := map[netip.Prefix][]string{}
	for _, e := range filter.Exceptions {
		all = append(all, e)
		if _, known := links[e.From]; !known && e.From.IsValid() {
			links[e.From] = link.LinksWithin(e.From)
		}
		for _, out := range links[e.From] {
			start, wild := strings.CutSuffix(e.Out, "*")
			if (e.Out == "" || e.Out == out || wild && strings.HasPrefix(out, start)) && t.egress(out) == link.Uplink {
				masqueraded := e
				masqueraded.From, masqueraded.Out = netip.Prefix{}, out
				all = append(all, masqueraded)
			}
		}
	}
	filter.Exceptions = all
	return filter
}

// isOrdinary reports whether a final drop lets the host browse by the uplink. That hides nothing, so it is an outbound
// filter, and only for the host.
func (t tunnels) isOrdinary(filter model.OutputFilter) bool {
	return !slices.ContainsFunc(filter.Denials, t.namesVPN) && slices.ContainsFunc(filter.Exceptions, func(e model.Exception) bool {
		return e.AllowsWeb() && (e.Out == "" || t.egress(e.Out) == link.Uplink)
	})
}

// unlessOrdinary withdraws the guess that an output chain waits for a VPN, if the chain is an outbound filter. A tunnel that
// has had the default route is no guess: the accept for HTTPS may be for the VPN's own connection.
func (t tunnels) unlessOrdinary(found model.Confinement, table model.Table, name string, family kernel.Family) model.Confinement {
	if found.Confined && !t.includeDefault(found.Tunnels) && t.isOrdinary(t.outputFilter(table, name, family)) {
		return model.Confinement{}
	}
	return found
}

// CopiedKillSwitches returns the kill switches that filter only the host's own traffic, and that Cleat copies for the
// containers that it masquerades.
func (v View) CopiedKillSwitches() (all []KillSwitch) {
	for _, family := range kernel.Families {
		found := v.snapshot.outputSwitch(family)
		if found.copied != nil && (len(all) == 0 || all[0].Name != found.place) {
			all = append(all, v.snapshot.tunnels.describe(found.place, found.tunnels))
		}
	}
	return all
}
