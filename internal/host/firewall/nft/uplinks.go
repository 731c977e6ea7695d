package nft

import (
	"errors"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// uplinksChain marks a new connection to a published port by its uplink, unless somebody else has marked it.
const uplinksChain = "uplinks"

// lastBeforeRouting lets others mark a packet first, and comes before firewalld's reverse path filter at 10.
const lastBeforeRouting nftables.ChainPriority = 5

func uplinkChains(uplinks []model.Uplink) []model.Item {
	arrivals := chain{name: uplinksChain}
	for _, u := range uplinks {
		for _, addr := range u.Addresses {
			arrivals.rules = append(arrivals.rules, newRule("routed by source", stmt.IsFamily(u.Family), stmt.InputLink.Equals(stmt.LinkName(u.Link)),
				stmt.Destination(u.Family).Equals(addr.AsSlice()), stmt.ConnectionMark.Equals(stmt.Word(0)), stmt.MarkConnection(u.Mark)))
		}
	}
	return append([]model.Item{arrivals}, packetMarkChains(uplinks)...)
}

// packetMarkChains give the packets of such a connection its mark for the routing decision alone.
func packetMarkChains(uplinks []model.Uplink) []model.Item {
	before := chain{name: "uplinks_prerouting", hook: base(nftables.ChainTypeFilter, nftables.ChainHookPrerouting, lastBeforeRouting)}
	after := chain{name: "uplinks_forward", hook: base(nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityRaw)}
	for _, u := range uplinks {
		family, own := stmt.IsFamily(u.Family), stmt.ConnectionMark.Is(u.Mark, model.UplinkMask)
		before.rules = append(before.rules, newRule("to be routed", family, own, stmt.Mark.Is(0, u.Yields), stmt.SetMarkBits(u.Mark, model.UplinkMask)))
		after.rules = append(after.rules, newRule("routed", family, own, stmt.Mark.Is(u.Mark, model.UplinkMask), stmt.SetMarkBits(0, model.UplinkMask)))
	}
	return []model.Item{before, after}
}

// markFor returns what another driver's ports need of this table.
func (t *Table) markFor(rules model.Rules) []model.Item {
	onUplink := func(m ledger.Mapping) bool { return len(model.UplinksOf(t.Uplinks, kernel.FamilyOf(m.HostIP))) > 0 }
	if !slices.Contains(t.MarksFor, rules.Driver) || !slices.ContainsFunc(rules.Mappings(), onUplink) {
		return nil
	}
	return t.shared("packet marks", func() []model.Item { return append(packetMarkChains(t.Uplinks), tableItem{}) })
}

// ProbeMarks is Probe for what markFor makes, which needs no NAT.
func (c *Conn) ProbeMarks() error {
	if kernel.NFTables.Disabled() || c.Absent() {
		return errors.New("the kernel has no nf_tables")
	}
	return c.try(packetMarkChains([]model.Uplink{{Family: kernel.IPv4, Mark: 1, Yields: model.UplinkMask}}))
}
