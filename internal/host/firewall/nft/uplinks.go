package nft

import (
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// uplinksChain notes the uplink of a new connection to a published port: in its mark, unless somebody else has set that, and
// in a label.
const uplinksChain = "uplinks"

const (
	// beforeNAT sees the address that a client asked for.
	beforeNAT nftables.ChainPriority = -105
	// lastBeforeRouting lets others mark a packet first, and comes before firewalld's reverse path filter at 10.
	lastBeforeRouting nftables.ChainPriority = 5
)

// arrivals returns a match for each way by which a request can be the uplink's. anyLink is for an uplink that names no link.
func arrivals(u model.Uplink, anyLink stmt.Clause) (matches []stmt.Clause) {
	var links []stmt.Clause
	for _, name := range u.Links {
		links = append(links, stmt.InputLink.Equals(stmt.LinkName(name)))
	}
	if len(links) == 0 {
		links = []stmt.Clause{anyLink}
	}
	for _, link := range links {
		for _, addr := range u.Addresses {
			matches = append(matches, slices.Concat(stmt.IsFamily(u.Family), link, stmt.Destination(u.Family).Equals(addr.AsSlice())))
		}
	}
	return matches
}

func uplinkChains(uplinks []model.Uplink, labels bool) []model.Item {
	own := chain{name: uplinksChain}
	for _, u := range uplinks {
		// The host's own connections pass this chain too.
		for _, arrives := range arrivals(u, stmt.NotFromHost) {
			own.rules = append(own.rules,
				newRule("routed by source", arrives, stmt.ConnectionMark.Equals(stmt.Word(0)), stmt.MarkConnection(u.Mark)))
			if labels {
				own.rules = append(own.rules, newRule("routed by source", arrives, stmt.SetLabel(u.Label())))
			}
		}
	}
	return append([]model.Item{own}, packetMarkChains(uplinks, labels)...)
}

// labelChain labels connections for iptables, which cannot: its connlabel match is missing from many builds,
// and those could then no longer list the table. The chain does not know the ports, so it labels all requests for the addresses.
func labelChain(uplinks []model.Uplink) chain {
	own := chain{name: "uplinks_label", hook: base(nftables.ChainTypeFilter, nftables.ChainHookPrerouting, beforeNAT)}
	for _, u := range uplinks {
		for _, arrives := range arrivals(u, nil) {
			own.rules = append(own.rules,
				newRule("routed by source", arrives, stmt.InState(expr.CtStateBitNEW), stmt.SetLabel(u.Label())))
		}
	}
	return own
}

// packetMarkChains give the packets of such a connection the uplink's mark for the routing decision alone.
func packetMarkChains(uplinks []model.Uplink, labels bool) []model.Item {
	before := chain{name: "uplinks_prerouting", hook: base(nftables.ChainTypeFilter, nftables.ChainHookPrerouting, lastBeforeRouting)}
	after := chain{name: "uplinks_forward",
		hook: base(nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityRaw)}
	for _, u := range uplinks {
		signs := []stmt.Clause{stmt.ConnectionMark.Is(u.Mark, model.UplinkMask)}
		if labels {
			signs = append(signs, slices.Concat(stmt.HasLabel(u.Label()), stmt.Translated))
		}
		for _, sign := range signs {
			own := slices.Concat(stmt.IsFamily(u.Family), sign)
			before.rules = append(before.rules,
				newRule("to be routed", own, stmt.Mark.Is(0, u.Yields), stmt.SetMarkBits(u.Mark, model.UplinkMask)))
			after.rules = append(after.rules,
				newRule("routed", own, stmt.Mark.Is(u.Mark, model.UplinkMask), stmt.SetMarkBits(0, model.UplinkMask)))
		}
	}
	return []model.Item{before, after}
}

// markFor returns what another driver's ports need of this table.
func (t *Table) markFor(rules model.Rules) []model.Item {
	onUplink := func(m ledger.Mapping) bool { return len(model.UplinksOf(t.Uplinks, kernel.FamilyOf(m.HostIP))) > 0 }
	if !slices.Contains(t.MarksFor, rules.Driver) || !slices.ContainsFunc(rules.Mappings(), onUplink) {
		return nil
	}
	return t.shared("packet marks", func() []model.Item {
		labels := t.CanLabel()
		items := append(packetMarkChains(t.Uplinks, labels), tableItem{})
		if labels {
			items = append(items, labelChain(t.Uplinks))
		}
		return items
	})
}

var sampleUplinks = []model.Uplink{{Family: kernel.IPv4, Mark: 1, Yields: model.UplinkMask}}

// ProbeMarks is Probe for what markFor makes, which needs no NAT.
func (c *Conn) ProbeMarks() error { return c.probeMarks(false) }

// ProbeLabels is ProbeMarks with conntrack labels, which a kernel may be built without.
func (c *Conn) ProbeLabels() error { return c.probeMarks(true) }

func (c *Conn) probeMarks(labels bool) error {
	if kernel.NFTables.Disabled() || c.Absent() {
		return errors.New("the kernel has no nf_tables")
	}
	return c.try(packetMarkChains(sampleUplinks, labels))
}
