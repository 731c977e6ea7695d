// Package probe finds out why packets do not reach a peer. It needs nothing of
// the peer but answers to pings, so it works on Flannel's nodes too.
package probe

import (
	"context"
	"net/netip"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// peerPings is the pings for one peer: to its own address, and to the one that it has in the tunnel.
type peerPings struct {
	outerSmall, outerFull, innerSmall, innerFull *echo
	// The path's MTU is at least passes, and less than fails.
	passes, fails int
}

// Run probes peers in one family, all at once, and returns a result for each. local is the node's address in that family.
func Run(ctx context.Context, local netip.Addr, tunnel mesh.FamilyTunnel, ends []cluster.End) ([]agentapi.Probe, error) {
	peers, needed := make([]peerPings, len(ends)), tunnel.MTU+tunnel.Overhead
	family := kernel.FamilyOf(local)
	var echoes []*echo
	send := func(from, to netip.Addr, size int) *echo {
		echoes = append(echoes, &echo{from: from, to: to, size: max(size, Small)})
		return echoes[len(echoes)-1]
	}
	for i, end := range ends {
		t := &peers[i]
		t.outerSmall, t.outerFull = send(local, end.Address, Small), send(local, end.Address, needed)
		if t.innerSmall, t.innerFull = t.outerSmall, t.outerFull; tunnel.Index != 0 {
			t.innerSmall, t.innerFull = send(netip.Addr{}, end.Subnet.Addr(), Small), send(netip.Addr{}, end.Subnet.Addr(), tunnel.MTU)
		}
	}
	if err := ping(ctx, family, echoes); err != nil {
		return nil, err
	}
	results := make([]agentapi.Probe, len(ends))
	for i, end := range ends {
		results[i] = agentapi.Probe{Address: end.Address, Verdict: peers[i].verdict(), Port: tunnel.Port, NeededMTU: needed}
		if results[i].Verdict == agentapi.SmallMTU {
			peers[i].passes, peers[i].fails = Small+tunnel.Overhead, needed
		}
	}
	err := measure(ctx, family, tunnel.Overhead, peers)
	for i, t := range peers {
		results[i].PathMTU = t.passes
	}
	return results, err
}

func (t peerPings) verdict() agentapi.Verdict {
	switch outer, inner := t.outerSmall.answered.Load(), t.innerSmall.answered.Load(); {
	case !outer && !inner:
		return agentapi.Silent
	case !inner:
		return agentapi.Blocked
	// The tunnel's full packets may arrive all the same, in fragments, which is slow and fragile.
	case !t.innerFull.answered.Load(), outer && !t.outerFull.answered.Load():
		return agentapi.SmallMTU
	}
	return agentapi.Reachable
}

// measure finds the path MTU to each peer. Each lost ping costs a timeout, so a round tries many sizes at once.
func measure(ctx context.Context, family kernel.Family, overhead int, peers []peerPings) error {
	const sizesPerRound = 12
	for {
		var echoes []*echo
		var updates []func()
		for i := range peers {
			t := &peers[i]
			// If small and full pings to the peer's own address fare the same, measure through the tunnel.
			template, less := t.outerSmall, 0
			if t.outerSmall.answered.Load() == t.outerFull.answered.Load() {
				template, less = t.innerSmall, overhead
			}
			step := max(1, (t.fails-t.passes+sizesPerRound-1)/sizesPerRound)
			for size := t.passes + step; size < t.fails; size += step {
				e := &echo{from: template.from, to: template.to, size: size - less}
				echoes, updates = append(echoes, e), append(updates, func() {
					if size < t.fails && e.answered.Load() {
						t.passes = size
					} else {
						t.fails = min(t.fails, size)
					}
				})
			}
		}
		if len(echoes) == 0 {
			return nil
		} else if err := ping(ctx, family, echoes); err != nil {
			return err
		}
		for _, update := range updates {
			update()
		}
	}
}
