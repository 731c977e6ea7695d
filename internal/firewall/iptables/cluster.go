package iptables

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

var (
	clusterChain = chain{"nat", model.OwnPrefix + "CLUSTER"}
	tunnelChain  = chain{"raw", model.OwnPrefix + "TUNNEL"}
)

func (b *Backend) cluster(node ledger.Node) (items []model.Item) {
	own := node.Driver == b.Driver
	for _, network := range kernel.OfFamily(node.Networks, b.Family) {
		if !node.Forward || !own && !b.Blocks {
			continue
		}
		// An accept would overrule the zone that the network is put in.
		if items = append(items, consult(model.AdminChain)...); !b.Zoned {
			in, hooks := accepting(own)
			items = append(append(items, hooks...), in.rule(last, "", "-s", network.String(), "-j", "ACCEPT"), in.rule(last, "", "-d", network.String(), "-j", "ACCEPT"))
		}
	}
	if !own {
		return items
	}
	if steps := model.ClusterNAT(node, b.Family); node.Masquerade && len(steps) > 0 {
		items = append(items, clusterChain, chain{"nat", "POSTROUTING"}.rule(last, "", "-j", clusterChain.name),
			clusterChain.rule(first, "", "-m", "mark", "--mark", fmt.Sprintf("%#[1]x/%#[1]x", 1<<model.KubeProxyMarkBit), "-j", "RETURN"))
		for _, step := range steps {
			at, action := first, []string{"-j", "RETURN"}
			if step.Masquerade {
				if at, action = last, []string{"-j", "MASQUERADE"}; node.RandomPorts {
					action = append(action, "--random-fully")
				}
			}
			items = append(items, clusterChain.rule(at, "", slices.Concat(words("-s", step.From), words("-d", step.To), action)...))
		}
	}
	for _, end := range node.Untracked {
		if kernel.FamilyOf(end.Addr()) == b.Family {
			items = append(items, tunnelChain, chain{"raw", "OUTPUT"}.rule(last, "", "-p", "udp", "-j", tunnelChain.name),
				tunnelChain.rule(last, "", "-s", end.Addr().String(), "-p", "udp", "--dport", strconv.Itoa(int(end.Port())), "-j", "CT", "--notrack"))
		}
	}
	return items
}

func words(option string, match model.Match) []string {
	if !match.IsValid() {
		return nil
	} else if match.Not {
		return []string{"!", option, match.String()}
	}
	return []string{option, match.String()}
}
