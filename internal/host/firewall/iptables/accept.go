package iptables

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

var markGate = []string{"-j", gateSetChain.name}

// gateChains set one of model.GateMarks, and lead the packets that have one to the accepts, without it.
func gateChains() []model.Item {
	items := []model.Item{gateMarkChain, gateSetChain, gateChain}
	for i, mark := range model.GateMarks {
		marked := chain{gateChain.table, fmt.Sprintf("%s-%d", gateChain.name, i)}
		items = append(items, marked,
			gateSetChain.rule(last, "", append(matchMarks(mark.Free), "-j", "MARK", "--set-xmark", bits(mark.Value, mark.Mask))...),
			gateChain.rule(last, "", append(matchMarks(mark.Set), "-j", marked.name)...),
			marked.rule(first, "", "-j", "MARK", "--set-xmark", bits(0, mark.Mask)),
			marked.rule(last, "", "-j", acceptChain.name))
	}
	return items
}

func matchMarks(matches []model.MarkMatch) (words []string) {
	for _, match := range matches {
		if words = append(words, "-m", "mark"); match.Negated {
			words = append(words, "!")
		}
		words = append(words, "--mark", bits(match.Value, match.Mask))
	}
	return words
}

// accepting returns the chain for accepts, and the items that it depends on. own says that the NAT is in this back end too.
func (b *Backend) accepting(own bool) (chain, []model.Item) {
	entry := chain{forwardChain.table, cmp.Or(b.Path.Chain, forwardChain.name)}
	items := []model.Item{acceptChain}
	if b.Path.Gate == "" {
		items = append(items, entry.rule(beforeCatchAll, "", "-j", acceptChain.name))
	} else {
		items = append(append(items, gateChains()...),
			entry.rule(beforeCatchAll, "", "-j", gateMarkChain.name),
			chain{entry.table, b.Path.Gate}.rule(beforeCatchAll, "", "-j", gateChain.name))
	}
	if own {
		return acceptChain, items
	}
	return otherBackendChain, append(items, otherBackendChain, otherBackendHook)
}

// outbound returns the target for what containers send, and the items that it depends on. Behind a kill switch, they open no
// connection by another link than its tunnels.
func (b *Backend) outbound() (target string, items []model.Item) {
	if !b.Confined {
		return model.Accept, nil
	}
	items = []model.Item{vpnChain, vpnChain.rule(last, "", "-m", "conntrack", "--ctdir", "REPLY", "-j", model.Accept)}
	for _, tunnel := range b.Tunnels {
		items = append(items, vpnChain.rule(last, "", "-o", linkWord(tunnel), "-j", model.Accept))
	}
	return vpnChain.name, items
}

func (b *Backend) accept(addr netip.Addr, own bool, owner ledger.Tag) []model.Item {
	in, items := b.accepting(own)
	target, confining := b.outbound()
	from, to := []string{"-s", addr.String()}, []string{"-d", addr.String()}
	items = append(append(items, confining...),
		in.rule(last, owner, append(from, "-j", target)...),
		in.rule(last, owner, append(to, "-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", model.Accept)...))
	if b.Confined {
		items = append(items, vpnChain.rule(last, owner, append(to, "-j", model.Accept)...))
	}
	if b.Path.Gate != "" {
		items = append(items, gateMarkChain.rule(last, owner, append(from, markGate...)...),
			gateMarkChain.rule(last, owner, append(to, markGate...)...))
	}
	return items
}
