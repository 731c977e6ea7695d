package nft

import (
	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
)

// uplinksChain marks a new connection to a published port by its uplink, unless somebody else has marked it.
const uplinksChain = "uplinks"

// lastBeforeRouting lets others mark a packet first, and comes before firewalld's reverse path filter at 10.
const lastBeforeRouting nftables.ChainPriority = 5

// uplinkChains give the packets of such a connection its mark for the routing decision alone.
func uplinkChains(uplinks []model.Uplink) []model.Item {
	arrivals := chain{name: uplinksChain}
	before := chain{name: "uplinks_prerouting", hook: base(nftables.ChainTypeFilter, nftables.ChainHookPrerouting, lastBeforeRouting)}
	after := chain{name: "uplinks_forward", hook: base(nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityRaw)}
	for _, u := range uplinks {
		family, own := stmt.IsFamily(u.Family), stmt.ConnectionMark.Is(u.Mark, model.UplinkMask)
		for _, addr := range u.Addresses {
			arrivals.rules = append(arrivals.rules, newRule("routed by source", family, stmt.InputLink.Equals(stmt.LinkName(u.Link)),
				stmt.Destination(u.Family).Equals(addr.AsSlice()), stmt.ConnectionMark.Equals(stmt.Word(0)), stmt.MarkConnection(u.Mark)))
		}
		before.rules = append(before.rules, newRule("to be routed", family, own, stmt.Mark.Is(0, u.Yields), stmt.SetMarkBits(u.Mark, model.UplinkMask)))
		after.rules = append(after.rules, newRule("routed", family, own, stmt.Mark.Is(u.Mark, model.UplinkMask), stmt.SetMarkBits(0, model.UplinkMask)))
	}
	return []model.Item{arrivals, before, after}
}
