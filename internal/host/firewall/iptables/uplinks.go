package iptables

import (
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

var (
	// arrivalsChain marks a new connection to a published port by its uplink, unless somebody else has marked it.
	arrivalsChain = chain{"nat", model.UplinksChain}
	// These give the packets of such a connection its mark for the routing decision alone.
	beforeRoutingChain = chain{"mangle", model.UplinksChain}
	afterRoutingChain  = chain{"mangle", model.OwnPrefix + "ROUTED"}
)

func bits(value, mask uint32) string { return fmt.Sprintf("%#x/%#x", value, mask) }

// uplinkChains returns nothing for a host with no such uplink. The marking goes last, so that others may mark a packet first.
func uplinkChains(uplinks []model.Uplink) []model.Item {
	if len(uplinks) == 0 {
		return nil
	}
	items := []model.Item{
		arrivalsChain, beforeRoutingChain, afterRoutingChain,
		chain{"mangle", "PREROUTING"}.rule(last, "", "-m", "conntrack", "--ctstate", "DNAT", "-j", beforeRoutingChain.name),
		chain{"mangle", "FORWARD"}.rule(first, "", "-m", "conntrack", "--ctstate", "DNAT", "-j", afterRoutingChain.name),
	}
	for _, u := range uplinks {
		// Each rule replaces the packet's mark, if the connection is the uplink's and the mark is as given.
		remark := func(in chain, from string, to uint32) rule {
			return in.rule(last, "", "-m", "connmark", "--mark", bits(u.Mark, model.UplinkMask), "-m", "mark", "--mark", from,
				"-j", "MARK", "--set-xmark", bits(to, model.UplinkMask))
		}
		for _, from := range arrivals(u) {
			for _, addr := range u.Addresses {
				items = append(items, arrivalsChain.rule(first, "", slices.Concat(from, []string{"-d", addr.String(),
					"-m", "connmark", "--mark", "0", "-j", "CONNMARK", "--set-xmark", bits(u.Mark, model.UplinkMask)})...))
			}
		}
		unmarked := bits(0, u.Yields)
		items = append(items,
			remark(arrivalsChain, unmarked, u.Mark), // The first packet has passed mangle already.
			remark(beforeRoutingChain, unmarked, u.Mark),
			remark(afterRoutingChain, bits(u.Mark, model.UplinkMask), 0))
	}
	return items
}

// arrivals returns a match for each way by which a request can be the uplink's.
func arrivals(u model.Uplink) (matches [][]string) {
	if len(u.Links) == 0 {
		return [][]string{{"-m", "addrtype", "!", "--src-type", "LOCAL"}} // The host's own connections pass the chain too.
	}
	for _, name := range u.Links {
		matches = append(matches, []string{"-i", name})
	}
	return matches
}
