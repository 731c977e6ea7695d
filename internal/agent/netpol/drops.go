package netpol

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// dropLog is the latest denied packets.
type dropLog struct {
	mu    sync.Mutex
	drops []agentapi.Drop
}

const maxDrops = 1000

// recordDrop records a packet that the host's tables have denied.
func (e *enforcer) recordDrop(packet enforce.DeniedPacket) {
	if e.recordLogged(packet) || e.recordHostDrop(packet) {
		return
	}
	e.recordDropThrough(e.vethOf(packet), packet)
}

// recordDropThrough looks up the pods' names at once, since their addresses may soon belong to other pods.
// The interface is nil for the pod network.
func (e *enforcer) recordDropThrough(through *policy.Interface, packet enforce.DeniedPacket) {
	flow := packet.Flow
	reason, trial := strings.CutPrefix(packet.Reason, nft.TrialPrefix)
	drop := agentapi.Drop{Time: time.Now().UTC(), Flow: flow, Reason: reason, Audit: e.mode.Audit, Trial: trial}
	var sender string
	var ruling agentapi.Ruling
	if reason == policy.Forged {
		sender = packet.Link()
	}
	e.mu.Lock()
	cluster := e.cluster
	if through != nil {
		cluster, drop.Network = cluster.Through(*through, flow, directionOf(packet)), through.Network
	}
	drop.To = cluster.End(flow.To.Address)
	switch {
	case reason == policy.Forged && through != nil:
		drop.From.Pod = through.Pod.String()
	case reason == policy.Forged:
		// The pod that holds a forged source address did not send the packet, so the sender is found by its link.
		drop.From.Pod = e.cluster.Sender(sender)
	default:
		drop.From, ruling = cluster.End(flow.From.Address), cluster.Ruling(flow, policy.Direction(reason))
	}
	e.mu.Unlock()
	if reason != policy.Forged && through == nil {
		drop.To.Name = e.domains.nameOf(flow)
	}
	if trial && !ruling.Allowed && e.mode.Audit {
		return // In audit mode the trial also sees what the enforced policies deny, and that has been recorded.
	} else if trial && ruling.Trial != nil {
		ruling = *ruling.Trial
	}
	// A fixed rule can drop a packet that some policy's rule allows, and so can a change that has come since.
	if drop.Isolating = ruling.Isolating; !ruling.Allowed {
		drop.Decider = ruling.Decider
	}
	e.keepDrop(drop)
}

func (l *dropLog) add(drop agentapi.Drop) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Serial numbers come from the clock, so that they keep rising when the agent restarts.
	if drop.Serial = drop.Time.UnixMicro(); len(l.drops) > 0 {
		drop.Serial = max(drop.Serial, l.drops[len(l.drops)-1].Serial+1)
	}
	l.drops = append(l.drops[max(0, len(l.drops)+1-maxDrops):], drop)
}

func (l *dropLog) after(serial int64) []agentapi.Drop {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(append([]agentapi.Drop{}, l.drops...), func(drop agentapi.Drop) bool { return drop.Serial <= serial })
}

func (e *enforcer) listDrops(ctx context.Context, request agentapi.DropsRequest) ([]agentapi.Drop, error) {
	for {
		if drops := e.drops.after(request.After); len(drops) > 0 || !request.Wait || ctx.Err() != nil {
			return drops, nil
		}
		time.Sleep(100 * time.Millisecond)
	}
}
