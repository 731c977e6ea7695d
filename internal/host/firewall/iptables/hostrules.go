package iptables

import (
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

var (
	inputHook  = chain{"filter", "INPUT"}.rule(beforeHostRules, "", "-j", model.OwnPrefix+"INPUT")
	outputHook = chain{"filter", "OUTPUT"}.rule(beforeHostRules, "", "-j", model.OwnPrefix+"OUTPUT")
)

// acceptAsFelix lets through INPUT and OUTPUT what Calico's Felix does, since the host's own rules have never had to mention it.
// The tunnel filter and the pods' policy are in other tables, and so still apply.
func (b *Backend) acceptAsFelix(node ledger.Node) []model.Item {
	if node.Calico == nil || !node.Forward {
		return nil
	}
	var input, output [][]string
	var nodes networkSet
	for _, tunnel := range model.FilteredTunnels(node, b.Family) {
		if input = append(input, outerPackets(tunnel)); !b.HostDenies(outputHook.chain.name) {
			continue
		}
		nodes = b.nodeSet(node)
		for _, destination := range nodes.matches(toSide, model.Match{PodNetwork: true}) {
			output = append(output, slices.Concat(destination, outerPackets(tunnel)))
		}
	}
	if node.Calico.AcceptsPods && (!node.Calico.FollowsKubeProxy || !b.KubeProxyInNFT) && len(kernel.OfFamily(node.Networks, b.Family)) > 0 {
		input = append(input, []string{"-i", "cali+"})
	}
	late := node.Calico.AfterHostRules
	return slices.Concat(b.acceptIn(inputHook, late, input, networkSet{}), b.acceptIn(outputHook, late, output, nodes))
}

// acceptIn accepts what the matches describe, which may use the set, if the host's rules in the hook's chain might drop it.
// With late, it overrules only their catch-all.
func (b *Backend) acceptIn(hook rule, late bool, matches [][]string, set networkSet) (items []model.Item) {
	// If the host has no iptables, the rules are a container's, and are not the host's firewall.
	if len(matches) == 0 || !b.HostDenies(hook.chain.name) || b.findTool() != nil {
		return nil
	}
	accept := chain{hook.chain.table, model.OwnPrefix + hook.chain.name}
	if late {
		accept.name += "-LAST"
		hook = hook.chain.rule(beforeCatchAll, "", "-j", accept.name)
	}
	for _, match := range matches {
		r := accept.rule(last, "", append(match, "-j", model.Accept)...)
		r.set = set
		items = append(items, r)
	}
	return append(items, accept, hook)
}
