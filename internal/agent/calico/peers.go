package calico

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agent/podnetwork"
	"github.com/cleatnet/cleat/internal/agent/probe"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// backend names the pools' encapsulations.
func (v *view) backend() string {
	var names []string
	for _, one := range v.Pools {
		names = append(names, string(one.Encapsulation))
	}
	slices.Sort(names)
	return agentapi.CalicoBackend + strings.Join(slices.Compact(names), "+")
}

// destinations returns each node's blocks and borrowed addresses, as its routes have them. A block stays whole, whatever it has lent.
func (t *topology) destinations() map[string][]netip.Prefix {
	all := map[string][]netip.Prefix{}
	for _, b := range t.Blocks {
		all[b.Node] = append(all[b.Node], b.CIDR)
		for _, borrowed := range b.Borrowed {
			all[borrowed.Node] = append(all[borrowed.Node], kernel.SingleIP(borrowed.Addr))
		}
	}
	return all
}

// peers lists the local node and then the others. It pings those that are routed, as far as the request says.
func (n *network) peers(ctx context.Context, op agentapi.Op) ([]agentapi.Peer, error) {
	v := n.view.Load()
	if v == nil {
		return nil, podnetwork.NotJoined(n.agent)
	}
	subnets, backend := v.destinations(), v.backend()
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(v.Nodes)), func(name string) bool { return name == v.Self })
	var peers []agentapi.Peer
	for _, name := range append([]string{v.Self}, names...) {
		peer := agentapi.Peer{
			Name: name, Backend: backend, State: agentapi.Routed, Addresses: []netip.Addr{},
			Subnets: append([]netip.Prefix{}, kernel.Aggregate(subnets[name])...),
		}
		for _, family := range kernel.Families {
			if node := v.Nodes[name]; node.Address.Of(family).IsValid() {
				peer.Addresses = append(peer.Addresses, node.Address.Of(family).Addr())
			}
		}
		if name == v.Self {
			peer.State = agentapi.Self
		} else if refusal := v.refusals[name]; refusal != nil {
			peer.State, peer.Reason = agentapi.Refused, refusal.Error()
		} else if len(peer.Addresses) == 0 {
			continue // It runs neither calico-node nor the agent yet.
		}
		peers = append(peers, peer)
	}
	chosen := probe.Choose(op, v.Self, peers)
	for _, family := range v.host.Families {
		if len(chosen) == 0 {
			break
		} else if err := v.probe(ctx, family, peers, chosen); err != nil {
			return nil, err
		}
	}
	return peers, nil
}

// probe pings the chosen peers through the family's tunnel, or with none at their own addresses.
func (v *view) probe(ctx context.Context, family kernel.Family, peers []agentapi.Peer, chosen map[string]bool) error {
	underlay := v.host.Underlays.Of(family)
	way := device{&mesh.FamilyTunnel{MTU: underlay.MTU}, calico.Unencapsulated, family}
	for _, one := range devicesOf(&v.tunnel) {
		if one.Index != 0 && one.family == family {
			way = one
		}
	}
	var ends []cluster.End
	var probed []*agentapi.Peer
	for i, peer := range peers {
		node := v.Nodes[peer.Name]
		outer := node.Address.Of(family).Addr()
		if inner := cmp.Or(node.tunnelAddress(way.encapsulation, family), outer); chosen[peer.Name] && outer.IsValid() {
			ends, probed = append(ends, cluster.End{Subnet: kernel.SingleIP(inner), Address: outer}), append(probed, &peers[i])
		}
	}
	results, err := probe.Run(ctx, underlay.Local, *way.FamilyTunnel, ends)
	for i, result := range results {
		probed[i].Probes = append(probed[i].Probes, result)
	}
	return err
}
