package firewall

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/firewall/iptables"
	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/firewall/nft"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// SetNode puts a cluster's rules in force in place of the last ones, or with nil
// takes them out. It also restores whatever somebody has flushed or deleted.
func (f *Firewall) SetNode(node *ledger.Node) error {
	return f.change(nil, func(s *session, intact bool) (err error) {
		if s.formerNode, err = f.Ledger.Node(); err != nil {
			return err
		}
		if s.nodeChanged = !s.formerNode.Equal(node); s.nodeChanged {
			err = f.Ledger.SetNode(node)
		}
		if err != nil || intact && !s.nodeChanged {
			return err
		}
		return s.restore(nil, "")
	})
}

// clusterNetworks returns those whose sources in firewalld are Cleat's.
func (s *session) clusterNetworks() (networks []netip.Prefix) {
	current, _ := s.Ledger.Node()
	for _, node := range []*ledger.Node{current, s.formerNode} {
		if node != nil && node.Forward {
			networks = append(networks, node.Networks...)
		}
	}
	return networks
}

// RandomPorts reports whether a driver can masquerade with fully random ports.
func RandomPorts(driver ledger.Driver) bool {
	if driver == ledger.NFT {
		return true
	}
	tool, err := iptables.FindTool(driver, kernel.IPv4)
	return err == nil && tool.RandomPorts()
}

// LegacyStamp sums up the outline of iptables-legacy, which sends no notice of a change. It starts no program.
func (f *Firewall) LegacyStamp() (string, error) {
	var s survey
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
	return v.NFT.Tables[nft.Policy] != nil || v.NFT.Tables[nft.BridgePolicy] != nil
}

// RemovePolicy ends the enforcement of NetworkPolicy, and lets pods start without it.
func (f *Firewall) RemovePolicy() error {
	ruleset, err := f.conn.Peek()
	for _, id := range []nft.TableID{nft.Policy, nft.BridgePolicy} {
		if err == nil && ruleset.Tables[id] != nil {
			err = f.conn.DeleteTable(id)
		}
	}
	return errors.Join(err, f.Ledger.SetPoliced(false))
}
