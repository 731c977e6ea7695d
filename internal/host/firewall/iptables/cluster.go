package iptables

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

var (
	tunnelChain = chain{"nat", model.OwnPrefix + "TUNNEL"}
	unmarkChain = chain{"raw", model.OwnPrefix + "TUNNEL"}
)

func (b *Backend) cluster(node ledger.Node) (items []model.Item) {
	own := node.Driver == b.Driver
	if items = b.acceptAsFelix(node); !own && !b.Blocks {
		return items
	}
	networks := b.networkSet(node)
	add := func(in chain, at position, from, to model.Match, action ...string) {
		for _, source := range networks.matches(fromSide, from) {
			for _, destination := range networks.matches(toSide, to) {
				r := in.rule(at, "", slices.Concat(source, destination, action)...)
				r.set = networks
				items = append(items, r)
			}
		}
	}
	if node.Forward && b.accepts(own) && len(networks.ranges) > 0 {
		// An accept would overrule the zone that the network is put in.
		if items = append(items, jumpToAdminChain(model.AdminChain)...); !b.Zoned {
			in, hooks := b.accepting(own)
			target, confining := b.outbound()
			items = slices.Concat(items, hooks, confining)
			add(in, last, model.Match{PodNetwork: true}, model.Match{}, "-j", target)
			add(in, last, model.Match{}, model.Match{PodNetwork: true}, "-j", "ACCEPT")
			if b.Path.Gate != "" {
				add(gateMarkChain, last, model.Match{PodNetwork: true}, model.Match{}, markGate...)
				add(gateMarkChain, last, model.Match{}, model.Match{PodNetwork: true}, markGate...)
			}
		}
	}
	if !own {
		return items
	}
	if steps := model.ClusterNAT(node, b.Family); node.Masquerade && len(steps) > 0 {
		clusterChain := chain{"nat", node.Slot.Mark(model.OwnPrefix+"CLUSTER", "-")}
		items = append(items, clusterChain, chain{"nat", "POSTROUTING"}.rule(last, "", "-j", clusterChain.name),
			clusterChain.rule(first, "", "-m", "mark", "--mark",
				fmt.Sprintf("%#[1]x/%#[1]x", 1<<model.KubeProxyMarkBit), "-j", "RETURN"))
		for _, step := range steps {
			at, action := first, []string{"-j", "RETURN"}
			if step.Masquerade {
				if at, action = last, []string{"-j", "MASQUERADE"}; node.RandomPorts {
					action = append(action, "--random-fully")
				}
			}
			if step.HostVia != "" {
				action = append([]string{"-o", step.HostVia, "-m", "addrtype", "--src-type", "LOCAL"}, action...)
			}
			add(clusterChain, at, step.From, step.To, action...)
		}
		if b.KillSwitch != nil {
			items = append(items, b.killSwitch()...)
			add(denyChain, last, model.Match{PodNetwork: true}, model.Match{}, "-j", killSwitchChain.name)
			add(killSwitchChain, first, model.Match{}, model.Match{PodNetwork: true}, "-j", model.Return)
		}
	}
	for _, end := range node.Untranslated {
		if kernel.FamilyOf(end.Addr()) == b.Family {
			items = append(items, untranslated(end)...)
		}
	}
	return slices.Concat(items, b.tunnelFilter(node), b.serviceLoopFilter(node))
}

// serviceLoopFilter drops what is sent to an advertised address that no Service has. Replies to such an address pass.
func (b *Backend) serviceLoopFilter(node ledger.Node) (items []model.Item) {
	if node.Calico == nil {
		return nil
	}
	filter := chain{"mangle", node.Slot.Mark(model.OwnPrefix+"SERVICE-LOOPS", "-")}
	for _, services := range kernel.OfFamily(node.Calico.ServiceRanges, b.Family) {
		items = append(items, filter.rule(last, "", "-d", services.String(), "-j", model.Drop))
	}
	if len(items) == 0 {
		return nil
	}
	return append(items, filter,
		chain{"mangle", "FORWARD"}.rule(first, "", "-m", "conntrack", "--ctstate", "INVALID,NEW,UNTRACKED", "-j", filter.name))
}

// tunnelFilter drops the tunnels' packets that are not from a node.
func (b *Backend) tunnelFilter(node ledger.Node) (items []model.Item) {
	filter := chain{"mangle", node.Slot.Mark(model.OwnPrefix+"TUNNEL-SENDERS", "-")}
	for _, tunnel := range model.FilteredTunnels(node, b.Family) {
		items = append(items, chain{"mangle", "INPUT"}.rule(first, "", append(outerPackets(tunnel), "-j", filter.name)...))
	}
	if len(items) == 0 {
		return nil
	}
	senders := b.nodeSet(node)
	for _, source := range senders.matches(fromSide, model.Match{PodNetwork: true}) {
		r := filter.rule(first, "", append(source, "-j", model.Return)...)
		r.set = senders
		items = append(items, r)
	}
	return append(items, filter, filter.rule(last, "", "-j", model.Drop))
}

func outerPackets(tunnel ledger.CalicoTunnel) []string {
	if tunnel.Port == 0 {
		return []string{"-p", strconv.Itoa(unix.IPPROTO_IPIP)}
	}
	return []string{"-p", "udp", "--dport", strconv.Itoa(int(tunnel.Port))}
}

// untranslated keeps masquerade off a tunnel's outer packets, by translating their source to itself
// first. kube-proxy puts its own rule ahead of that when it starts, so they also lose its mark.
func untranslated(end netip.AddrPort) []model.Item {
	outer := []string{"-s", end.Addr().String(), "-p", "udp", "--dport", strconv.Itoa(int(end.Port()))}
	return []model.Item{
		tunnelChain, chain{"nat", "POSTROUTING"}.rule(first, "", "-p", "udp", "-j", tunnelChain.name),
		tunnelChain.rule(last, "", slices.Concat(outer, []string{"-j", "SNAT", "--to-source", end.Addr().String()})...),
		unmarkChain, chain{"raw", "OUTPUT"}.rule(last, "", "-p", "udp", "-j", unmarkChain.name),
		unmarkChain.rule(last, "",
			slices.Concat(outer, []string{"-j", "MARK", "--set-xmark", fmt.Sprintf("0x0/%#x", 1<<model.KubeProxyMarkBit)})...),
	}
}
