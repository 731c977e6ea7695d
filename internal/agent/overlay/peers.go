package overlay

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agent/podnetwork"
	"github.com/cleatnet/cleat/internal/agent/probe"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

func describe(node cluster.Node, state agentapi.PeerState) agentapi.Peer {
	peer := agentapi.Peer{
		Name: node.Name, Backend: node.BackendType(), State: state,
		Subnets: append([]netip.Prefix{}, node.Subnets()...), Addresses: []netip.Addr{},
	}
	for _, family := range kernel.Families {
		if addr := node.Ends.Of(family).Address; addr.IsValid() {
			peer.Addresses = append(peer.Addresses, addr)
		}
	}
	return peer
}

// peers lists the local node and then the others. It pings those that are routed, as far as the request says.
func (n *network) peers(ctx context.Context, op agentapi.Op) ([]agentapi.Peer, error) {
	if !n.agent.Options.JoinsCluster() {
		return nil, errors.New("cleatd runs with --standalone, so this host has no peers")
	}
	view := n.view.Load()
	if view == nil {
		return nil, podnetwork.NotJoined(n.agent)
	}
	peers := make([]agentapi.Peer, len(view.Peers))
	for i, node := range view.Peers {
		if peers[i] = describe(node, agentapi.Routed); view.refusals[i] != nil {
			peers[i].State, peers[i].Reason = agentapi.Refused, view.refusals[i].Error()
		}
	}
	chosen := probe.Choose(op, view.Self.Name, peers)
	for _, tunnel := range view.tunnel.All() {
		if err := view.probe(ctx, tunnel, chosen, peers); err != nil {
			return nil, err
		}
	}
	slices.SortFunc(peers, func(a, b agentapi.Peer) int { return strings.Compare(a.Name, b.Name) })
	return slices.Insert(peers, 0, describe(view.Self, agentapi.Self)), nil
}

// probe pings the chosen peers that one tunnel carries. It adds the results to peers, which are in the order of the view's.
func (v *view) probe(ctx context.Context, by mesh.Tunnel, chosen map[string]bool, peers []agentapi.Peer) error {
	for _, family := range kernel.Families {
		tunnel := *by.Families.Of(family)
		if len(chosen) == 0 || tunnel.MTU == 0 {
			continue
		}
		var ends []cluster.End
		var peerIndexes []int
		for i, node := range v.Peers {
			if end := *node.Ends.Of(family); chosen[node.Name] && node.BackendType() == typeOf(by) && end.Subnet.IsValid() {
				ends, peerIndexes = append(ends, end), append(peerIndexes, i)
			}
		}
		results, err := probe.Run(ctx, v.underlays.Of(family).Local, tunnel, ends)
		if err != nil {
			return err
		}
		for at, i := range peerIndexes {
			peers[i].Probes = append(peers[i].Probes, results[at])
		}
	}
	return nil
}
