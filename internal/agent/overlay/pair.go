package overlay

import (
	"cmp"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agent/probe"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// pair is what a node that is changing its back end knows of one peer. Its methods only decide.
//
// Each node picks the back end for what it sends, and takes packets over all that it offers. So the two directions need not
// switch at the same moment.
type pair struct {
	// node is the peer as it was last listed, and change is what it offers.
	node   cluster.Node
	change cluster.Change
	// ways has one for each back end that both nodes run, in the peer's order.
	ways []way
	// using is the back end that carries the packets for the peer. It is empty if none can.
	using string
	// unproven says that using has never been seen to work, so that its trial goes on.
	unproven bool
	// tried says that this node has begun its trial. dueSince is when that was first held back.
	tried    bool
	dueSince time.Time
}

// way is one back end between two nodes.
type way struct {
	backendType string
	// links has the link of the route to each of the peer's subnets, unless the back end has a refusal.
	links   kernel.PerFamily[int]
	refusal error
}

func (p *pair) way(backendType string) (_ way, usable bool) {
	if i := slices.IndexFunc(p.ways, func(w way) bool { return w.backendType == backendType }); i >= 0 {
		return p.ways[i], p.ways[i].refusal == nil
	}
	return way{}, false
}

// oldestBut returns the usable way that the peer has had the longest, other than one. It is zero if there is none.
func (p *pair) oldestBut(backendType string) way {
	if i := slices.IndexFunc(p.ways, func(w way) bool { return w.refusal == nil && w.backendType != backendType }); i >= 0 {
		return p.ways[i]
	}
	return way{}
}

// agrees reports whether the peer wants a back end, and is ready to be sent packets over it.
func (p *pair) agrees(wanted string) bool {
	return p.change.Wanted() == wanted && (p.change.Stage == cluster.Prepared || p.change.Stage == cluster.Switched)
}

// keepUsable picks a back end if the pair has none, or has lost its own. switched says that the last agent sent only over wanted.
func (p *pair) keepUsable(wanted string, switched bool) {
	if _, usable := p.way(p.using); usable {
		return
	}
	p.using, p.unproven = p.oldestBut(wanted).backendType, false
	if _, usable := p.way(wanted); usable && (p.using == "" || switched && p.change.Wanted() == wanted) {
		p.using = wanted
	}
}

// trial returns the trial of the wanted back end, if one is due. A pair switches only to a back end that both nodes want,
// since neither will then give it up.
func (p *pair) trial(wanted string, size int) (t trial, due bool) {
	next, usable := p.way(wanted)
	former := p.oldestBut(wanted)
	if !usable || !p.agrees(wanted) || p.using == wanted && !p.unproven || former.backendType == "" {
		return t, false
	} else if p.using != wanted {
		former, _ = p.way(p.using)
	}
	for _, family := range kernel.Families {
		if to := p.node.Ends.Of(family).Subnet.Addr(); *next.links.Of(family) != 0 {
			*t.next.Of(family) = probe.Way{To: to, Link: *next.links.Of(family), Size: size}
			*t.former.Of(family) = probe.Way{To: to, Link: *former.links.Of(family), Size: size}
			t.direct = cmp.Or(t.direct, probe.Way{To: p.node.Ends.Of(family).Address, Size: probe.Small})
		}
	}
	return t, true
}

// apply acts on the verdict of the pair's trial.
func (p *pair) apply(wanted string, found verdict) {
	switch found {
	case works, likely:
		p.using, p.unproven = wanted, found == likely
	case blocked:
		if p.using == wanted {
			p.using, p.unproven = p.oldestBut(wanted).backendType, false
		}
	case undecided, silent:
	}
}

// needs reports whether either node may be sending to the other over a back end.
func (p *pair) needs(backendType string) bool {
	return p.using == backendType || p.change.MaySendOver(backendType)
}

// peer returns the peer as the mesh is to route it. One that no back end can reach gets the refusal of the oldest.
func (p *pair) peer() cluster.Node {
	if len(p.ways) == 0 {
		return p.node
	}
	offer, _ := p.change.Offer(cmp.Or(p.using, p.ways[0].backendType))
	return p.node.Over(offer)
}
