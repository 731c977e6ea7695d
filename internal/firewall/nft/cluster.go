package nft

import (
	"encoding/binary"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

func cluster(node ledger.Node) (items []model.Item) {
	if node.Masquerade {
		items = append(items, chain{name: "cluster_masquerade", hook: sourceNAT(), rules: clusterMasquerade(node)})
	}
	untracked := chain{name: "cluster_tunnel", hook: base(nftables.ChainTypeFilter, nftables.ChainHookOutput, *nftables.ChainPriorityRaw)}
	for _, end := range node.Untracked {
		family := kernel.FamilyOf(end.Addr())
		untracked.rules = append(untracked.rules, newRule("outer packets stay as they are", isFamily(family),
			source(family).within(expr.CmpOpEq, kernel.Alone(end.Addr())), protocol.compare(expr.CmpOpEq, []byte{unix.IPPROTO_UDP}),
			destinationPort.compare(expr.CmpOpEq, binary.BigEndian.AppendUint16(nil, end.Port())), clause{&expr.Notrack{}}))
	}
	if len(untracked.rules) > 0 {
		items = append(items, untracked)
	}
	return items
}

func clusterMasquerade(node ledger.Node) []rule {
	rules := []rule{newRule("kube-proxy's to translate", hasMark(model.KubeProxyMarkBit), leave)}
	for _, family := range kernel.Families {
		for _, step := range model.ClusterNAT(node, family) {
			clauses := []clause{isFamily(family)}
			for _, match := range []struct {
				field field
				model.Match
			}{{source(family), step.From}, {destination(family), step.To}} {
				if match.IsValid() && match.Not {
					clauses = append(clauses, match.field.within(expr.CmpOpNeq, match.Prefix))
				} else if match.IsValid() {
					clauses = append(clauses, match.field.within(expr.CmpOpEq, match.Prefix))
				}
			}
			action := leave
			if step.Masquerade {
				action = clause{&expr.Masq{FullyRandom: node.RandomPorts}}
			}
			rules = append(rules, newRule(step.Purpose, append(clauses, action)...))
		}
	}
	return rules
}
