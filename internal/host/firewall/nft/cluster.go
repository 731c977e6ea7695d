package nft

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The first NAT chain to translate a connection wins, also if it changes nothing. So a
// translation of the tunnel's address to itself keeps every later masquerade off its packets.
const beforeMasquerade nftables.ChainPriority = 50

func cluster(node ledger.Node) (items []model.Item) {
	if node.Masquerade {
		items = append(items,
			chain{name: node.Slot.Mark("cluster_masquerade", "_"), hook: sourceNAT(), rules: clusterMasquerade(node)})
		for _, family := range kernel.Families {
			if networks := newNetworkSet(node, family); len(networks.ranges) > 0 {
				items = append(items, networks)
			}
		}
	}
	tunnel := chain{name: node.Slot.Mark("cluster_tunnel", "_"),
		hook: base(nftables.ChainTypeNAT, nftables.ChainHookPostrouting, beforeMasquerade)}
	for _, end := range node.Untranslated {
		family := kernel.FamilyOf(end.Addr())
		tunnel.rules = append(tunnel.rules, newRule("outer packets stay as they are", stmt.IsFamily(family),
			stmt.Source(family).Within(expr.CmpOpEq, kernel.SingleIP(end.Addr())), stmt.IsProtocol(unix.IPPROTO_UDP),
			stmt.DestinationPort.Compare(expr.CmpOpEq, stmt.Port(end.Port())), stmt.SNAT(end.Addr())))
	}
	if len(tunnel.rules) > 0 {
		items = append(items, tunnel)
	}
	return slices.Concat(items, tunnelFilter(node), serviceLoopFilter(node))
}

// serviceLoopFilter drops what is sent to an advertised address that no Service has. Replies to such an address pass.
func serviceLoopFilter(node ledger.Node) []model.Item {
	if node.Calico == nil || len(node.Calico.ServiceRanges) == 0 {
		return nil
	}
	filter := chain{name: node.Slot.Mark("cluster_service_loops", "_"),
		hook: base(nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityMangle)}
	for _, services := range node.Calico.ServiceRanges {
		family := kernel.FamilyOf(services.Addr())
		filter.rules = append(filter.rules, newRule("no Service has this address", stmt.IsFamily(family),
			stmt.Destination(family).Within(expr.CmpOpEq, services),
			stmt.InState(expr.CtStateBitINVALID|expr.CtStateBitNEW|expr.CtStateBitUNTRACKED), stmt.Drop))
	}
	return []model.Item{filter}
}

// tunnelFilter drops the tunnels' packets that are not from a node.
func tunnelFilter(node ledger.Node) (items []model.Item) {
	filter := chain{name: node.Slot.Mark("cluster_tunnel_senders", "_"),
		hook: base(nftables.ChainTypeFilter, nftables.ChainHookInput, *nftables.ChainPriorityMangle)}
	for _, family := range kernel.Families {
		tunnels, senders := model.FilteredTunnels(node, family), newSenderSet(node, family)
		for _, tunnel := range tunnels {
			outer := stmt.IsProtocol(unix.IPPROTO_IPIP)
			if tunnel.Port != 0 {
				outer = slices.Concat(stmt.IsProtocol(unix.IPPROTO_UDP), stmt.DestinationPort.Compare(expr.CmpOpEq, stmt.Port(tunnel.Port)))
			}
			filter.rules = append(filter.rules, newRule("only nodes send to "+tunnel.Device,
				stmt.IsFamily(family), outer, stmt.NotMemberOf(senders.name, stmt.Source(family)), stmt.Drop))
		}
		if len(tunnels) > 0 {
			items = append(items, senders)
		}
	}
	if len(filter.rules) > 0 {
		items = append(items, filter)
	}
	return items
}

func clusterMasquerade(node ledger.Node) []rule {
	rules := []rule{newRule("kube-proxy's to translate", stmt.HasMark(model.KubeProxyMarkBit), stmt.Leave)}
	for _, family := range kernel.Families {
		for _, step := range model.ClusterNAT(node, family) {
			clauses := []stmt.Clause{stmt.IsFamily(family)}
			for _, match := range []struct {
				field stmt.Field
				model.Match
			}{{stmt.Source(family), step.From}, {stmt.Destination(family), step.To}} {
				switch {
				case match.PodNetwork:
					clauses = append(clauses, stmt.MemberOf(networkSetName(node.Slot, family), match.field))
				case match.IsValid() && match.Not:
					clauses = append(clauses, match.field.Within(expr.CmpOpNeq, match.Prefix))
				case match.IsValid():
					clauses = append(clauses, match.field.Within(expr.CmpOpEq, match.Prefix))
				}
			}
			if step.HostVia != "" {
				clauses = append(clauses, stmt.LeavesBy(step.HostVia), stmt.FromHost)
			}
			action := stmt.Leave
			if step.Masquerade {
				action = stmt.Clause{&expr.Masq{FullyRandom: node.RandomPorts}}
			}
			rules = append(rules, newRule(step.Purpose, append(clauses, action)...))
		}
	}
	return rules
}
