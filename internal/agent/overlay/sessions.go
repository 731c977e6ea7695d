package overlay

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/cluster"
)

// sessions returns the subnets that the next back end has a session with. It is nil for a back end that has no handshakes.
type sessions func() map[netip.Prefix]bool

// sessionsOf reads the back end's devices once at most.
func sessionsOf(next mesh.Backend) sessions {
	if handshaker, is := next.(mesh.Handshaker); is {
		return sync.OnceValue(handshaker.Sessions)
	}
	return nil
}

func (s sessions) with(peer cluster.Node) bool {
	return !slices.ContainsFunc(peer.Subnets(), func(subnet netip.Prefix) bool { return !s()[subnet] })
}

// refine corrects the verdict of a trial with no answers. A session shows that the port is open, whatever the peer does with pings.
func (s sessions) refine(found verdict, peer cluster.Node) verdict {
	if s == nil || found != likely && found != silent {
		return found
	} else if s.with(peer) {
		return likely
	}
	return silent
}

// holdsBack reports whether a trial must wait until the peer's own has got through. Of each pair, the lower subnet goes first.
//
// Both nodes send from the port that they listen on. If they tried at once, each would open its own stateful firewall for the other,
// and a closed port would show only after the change, when the pair has been idle.
func (s sessions) holdsBack(p *pair, self cluster.Node) bool {
	if s == nil || p.tried || p.change.Stage == cluster.Switched || pairKey(self).Addr().Less(pairKey(p.node).Addr()) {
		return false
	}
	return !s.with(p.node)
}

// lookAgain wakes the job routes while a trial is held back, since no event tells of a new session.
// The pauses grow with the time since the latest such trial became due.
func (n *network) lookAgain(heldSince time.Time) {
	if n.change.nextLook != nil {
		n.change.nextLook.Stop()
	}
	if !heldSince.IsZero() {
		n.change.nextLook = time.AfterFunc(min(max(time.Since(heldSince)/2, 100*time.Millisecond), retryEvery), n.routes.Wake)
	}
}
