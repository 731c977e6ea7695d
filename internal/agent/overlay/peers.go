package overlay

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agent/podnetwork"
	"github.com/cleatnet/cleat/internal/agent/probe"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// backendOf returns the back end of a node. Flannel publishes no name for udp.
func backendOf(node cluster.Node) string { return cmp.Or(node.Backend, "udp") }

func describe(node cluster.Node, state agentapi.PeerState) agentapi.Peer {
	peer := agentapi.Peer{
		Name: node.Name, Backend: backendOf(node), State: state,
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
	for _, family := range kernel.Families {
		tunnel := *view.tunnel.Families.Of(family)
		if len(chosen) == 0 || tunnel.MTU == 0 {
			continue
		}
		var ends []cluster.End
		var peerIndexes []int
		for i, node := range view.Peers {
			if end := *node.Ends.Of(family); chosen[node.Name] && end.Subnet.IsValid() {
				ends, peerIndexes = append(ends, end), append(peerIndexes, i)
			}
		}
		results, err := probe.Run(ctx, view.underlays.Of(family).Local, tunnel, ends)
		if err != nil {
			return nil, err
		}
		for at, i := range peerIndexes {
			peers[i].Probes = append(peers[i].Probes, results[at])
		}
	}
	slices.SortFunc(peers, func(a, b agentapi.Peer) int { return strings.Compare(a.Name, b.Name) })
	return slices.Insert(peers, 0, describe(view.Self, agentapi.Self)), nil
}
