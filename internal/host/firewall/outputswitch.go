package firewall

import (
	"fmt"
	"maps"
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
	filter := c.table.OutputFilter(c.name, family)
	browses := slices.ContainsFunc(filter.Exceptions, func(e model.Exception) bool {
		return e.AllowsWeb() && (e.Out == "" || t.egress(e.Out) == link.Uplink)
	})
	// A final drop that lets the host browse by the uplink hides nothing. It is an outbound filter, and only for the host.
	if len(filter.Denials) == 0 || browses && !slices.ContainsFunc(filter.Denials, t.namesVPN) {
		return outputSwitch{}
	}
	return outputSwitch{c.place, found.Tunnels, model.NewKillSwitch(family, found.Tunnels, filter.Exceptions)}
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
