package firewall

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ipset"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// SetNode replaces an overlay's rules, and repairs whatever another program has flushed or deleted. If only the ranges have
// changed, it writes only the difference to the sets. If nothing has changed, it compares the sets with the kernel's.
func (f *Firewall) SetNode(node *ledger.Node) error {
	return f.change(fullCheck, nil, func(s *session, intact bool) error {
		others, former, err := s.nodesApartFrom(node.Slot)
		if err != nil {
			return err
		}
		if s.nodeChanged = !former.Equal(node); s.nodeChanged {
			if err := f.Ledger.SetNode(node); err != nil {
				return err
			}
		}
		if !intact || s.summary.Cluster != s.clusterSum(append(others, node)) {
			return s.rebuild(nil, "")
		} else if s.nodeChanged {
			return s.fillSets(node, former)
		}
		return s.fillSets(node, nil)
	})
}

// RemoveOverlay takes an overlay's rules out, and records that it is gone.
func (f *Firewall) RemoveOverlay(one ledger.Overlay) error {
	return f.change(quickCheck, nil, func(s *session, _ bool) error {
		others, former, err := s.nodesApartFrom(one.Slot)
		if err == nil && former != nil {
			err = s.keepZone(others, former.Networks, true)
		}
		if one.Removed, s.nodeChanged = true, true; err == nil {
			err = errors.Join(f.Ledger.RemoveNode(one.Slot), f.Ledger.SetOverlay(one))
		}
		if err != nil {
			return err
		}
		return s.rebuild(nil, "")
	})
}

// nodesApartFrom returns the other overlays' nodes, and the node of the overlay in that slot, if there is one.
func (s *session) nodesApartFrom(slot ledger.Slot) (others []*ledger.Node, own *ledger.Node, _ error) {
	all, err := s.Ledger.WholeNodes()
	for _, node := range all {
		if node.Slot == slot {
			own = node
		} else {
			others = append(others, node)
		}
	}
	return others, own, err
}

func (p *location) cluster(node *ledger.Node) []model.Item {
	if node == nil {
		return nil
	}
	return p.Render(model.Rules{Node: node})
}

func (s *session) clusterSum(nodes []*ledger.Node) (sum uint64) {
	for _, p := range s.locations {
		for _, node := range nodes {
			sum += model.Label{Key: p.name, Value: fmt.Sprint(model.Sum(p.cluster(node)))}.Sum()
		}
	}
	return sum
}

// calicoRulesOutdated reports whether a node of Calico's network needs other rules than it has. They depend on the host's INPUT
// and OUTPUT, which the summary leaves out so that no ADD has to read them.
func (s *session) calicoRulesOutdated() bool {
	if node, _ := s.Ledger.Node(); node == nil || node.Calico == nil {
		return false
	}
	nodes, err := s.Ledger.WholeNodes()
	return err != nil || s.clusterSum(nodes) != s.summary.Cluster
}

// fillSets gives the sets that the cluster's rules match their ranges. If known is not nil, the sets are assumed to hold its
// ranges now, and are not read.
func (s *session) fillSets(node, known *ledger.Node) error {
	for _, p := range s.locations {
		backend, keeps := p.Backend.(model.SetBackend)
		if !keeps {
			continue
		}
		changes, err := backend.Fill(p.cluster(node), p.cluster(known))
		if err != nil {
			return err
		} else if changes == 0 {
			continue
		}
		if s.noteWrite(p); !s.nodeChanged {
			s.Owners.Report(ledger.Restored, nil, fmt.Sprintf("corrected %d of the pod network's ranges for %s", changes, p.name))
		}
	}
	return nil
}

// removeIdleSets removes the IP sets that no rule matches any more.
func removeIdleSets() error {
	names, err := ipset.Own()
	for _, name := range names {
		err = errors.Join(err, ipset.Destroy(name))
	}
	return err
}

// canMatchSets reports whether iptables can match IP sets. It caches the answer.
func (s *session) canMatchSets(driver ledger.Driver, family kernel.Family) (can bool) {
	if cache := fmt.Sprintf("ipset-%s-%s", driver, family); !s.Ledger.LoadCache(cache, &can) {
		err := iptables.ProbeSets(driver, family)
		if can = err == nil; !can {
			s.Owners.Report(ledger.Warned, nil, "each of the pod network's many ranges gets rules of its own, which is slow; "+
				"install the kernel modules ip_set_hash_net and xt_set: "+err.Error())
		}
		s.Ledger.StoreCache(cache, can)
	}
	return can
}

// Port returns the number by which nftables events name this firewall as their sender, or 0.
func (f *Firewall) Port() uint32 {
	port, _ := f.conn.Port()
	return port
}

// RandomPorts reports whether a driver can masquerade with fully random ports.
func RandomPorts(driver ledger.Driver) bool {
	if driver == ledger.NFT {
		return true
	}
	tool, err := iptables.FindTool(driver, kernel.IPv4)
	return err == nil && tool.RandomPorts()
}

// LegacyStamp sums up the outline of iptables-legacy, which sends no event when it changes. It starts no program.
func (f *Firewall) LegacyStamp() (string, error) {
	var s snapshot
	if err := s.readLegacy(new(iptables.Legacy)); err != nil {
		return "", err
	}
	var sums []any
	for _, family := range kernel.Families {
		for _, name := range slices.Sorted(maps.Keys(s.legacy[family])) {
			var sum uint64
			for chain, content := range s.legacy[family][name] {
				sum += model.Label{Key: chain, Value: fmt.Sprint(content.PolicyDrop, content.Rules())}.Sum()
			}
			sums = append(sums, family, name, sum)
		}
	}
	return model.Hash(sums...), nil
}

// HasPolicy reports whether the agent's tables for NetworkPolicy are there.
func (v View) HasPolicy() bool {
	return v.NFT.Tables[nft.Policy] != nil || v.NFT.Tables[nft.BridgePolicy] != nil || v.NFT.Tables[nft.Handover] != nil
}
