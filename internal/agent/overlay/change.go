package overlay

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// change is the node's part in a change of the cluster's back end. An agent that starts with another back end than the node has
// keeps the former one beside it, and goes through these steps. No node waits for a rollout to reach the others.
//
//  1. It publishes both back ends, limits what its pods send, and has the firewall's rules written. It is then prepared.
//  2. It tries the new back end to each peer that wants it and is prepared too, and moves that peer's route once it works.
//     When all routes have moved, it has switched.
//  3. When all peers have switched too, it gives up the former back end, and its pods get the new MTU.
//
// Going back is a change like any other, which starts from whatever back ends the node has.
type change struct {
	stage cluster.Stage
	// switchedBefore says that the last agent had switched, so that peers may be giving up the former back end at any moment.
	switchedBefore bool
	// offeredBefore says that the last agent ran the wanted back end too. Peers may then be sending into sessions that are lost,
	// so no trial waits for theirs.
	offeredBefore bool
	// pairs are keyed by the peer's first subnet, and were worked out for the devices of pairsAt.
	pairs   map[netip.Prefix]*pair
	pairsAt time.Time
	// trials are due once the kernel has their routes. obstacles say why the new back end does not work for some peers.
	trials    []trial
	obstacles []string
	nextLook  *time.Timer
	// unneeded are the former back ends that no pair has needed since unneededSince.
	unneeded      []string
	unneededSince time.Time
	// podMTUs is empty unless running pods may need another MTU. endedAt is when they got their last one.
	podMTUs []int
	endedAt time.Time
}

// maxNamed limits the nodes that a status names.
const maxNamed = 5

func loaded[T any](pointer *atomic.Pointer[T]) T { return *cmp.Or(pointer.Load(), new(T)) }

func pairKey(peer cluster.Node) netip.Prefix { return cmp.Or(peer.Ends.V4.Subnet, peer.Ends.V6.Subnet) }

func (c *change) noteObstacle(format string, args ...any) {
	c.obstacles = append(c.obstacles, fmt.Sprintf(format, args...))
}

// restore keeps each peer on the back end that the last agent had for it.
func (c *change) restore(peers []cluster.Node) {
	c.pairs = map[netip.Prefix]*pair{}
	for _, peer := range peers {
		c.pairs[pairKey(peer)] = &pair{using: peer.BackendType()}
	}
}

// resumeChange starts or resumes a change, if the node has former back ends. It runs once, when the devices have been made.
func (n *network) resumeChange() {
	if len(n.tunnel.Former) == 0 {
		return
	}
	c, wanted, last := &n.change, n.backends.wanted().Type, cluster.ChangeOf(n.host.Published)
	c.stage, c.switchedBefore = cluster.Preparing, last.Stage == cluster.Switched && last.Wanted() == wanted
	_, c.offeredBefore = last.Offer(wanted)
	c.notePodMTUs(n.formerEnv.MTU, cmp.Or(n.agent.Snapshot().Previous, new(ledger.Node)).MTU)
	for _, tunnel := range n.tunnel.All() {
		c.notePodMTUs(tunnel.MTU())
	}
	slog.Info("changing the back end", "from", n.backends.formerTypes(), "to", wanted)
}

// ownChange returns what the node offers.
func (n *network) ownChange() cluster.Change {
	own := cluster.Change{Stage: n.change.stage}
	for _, tunnel := range n.tunnel.All() {
		own.Offers = append(own.Offers, offerOf(tunnel))
	}
	return own
}

// chooseBackends replaces each peer with what the back end that is to carry its packets knows of it.
// It returns the subnets whose routes are to move to another back end.
func (n *network) chooseBackends(self cluster.Node, peers []cluster.Node) (moving []netip.Prefix) {
	c, wanted := &n.change, n.backends.wanted().Type
	if len(n.backends) == 1 {
		for i, peer := range peers {
			if peer.Change != "" {
				peers[i] = publishedOver(peer, wanted)
			}
		}
		return nil
	}
	known, verdicts, live := c.pairs, loaded(&n.verdicts), sessionsOf(n.backends.wanted().driver)
	var heldSince time.Time
	c.pairs, c.trials, c.obstacles = make(map[netip.Prefix]*pair, len(peers)), nil, nil
	for i, peer := range peers {
		if peer.Fault != "" {
			continue
		}
		p := cmp.Or(known[pairKey(peer)], new(pair))
		if p.node != peer || !c.pairsAt.Equal(n.refreshedAt) {
			n.findWays(p, peer)
		}
		before, found := p.using, undecided
		p.keepUsable(wanted, c.switchedBefore)
		switch t, due := p.trial(wanted, n.sendMTU()); {
		case !due || c.stage == cluster.Preparing:
			p.tried, p.dueSince = false, time.Time{}
		case !c.offeredBefore && live.holdsBack(p, self):
			if p.dueSince = cmp.Or(p.dueSince, time.Now()); p.dueSince.After(heldSince) {
				heldSince = p.dueSince
			}
		default:
			c.trials, found, p.tried = append(c.trials, t), live.refine(verdicts[t], peer), true
			p.apply(wanted, found)
		}
		if before != "" && before != p.using {
			moving = append(moving, peer.Subnets()...)
		}
		n.noteObstacleTo(p, found)
		c.pairs[pairKey(peer)], peers[i] = p, p.peer()
	}
	c.pairsAt, c.switchedBefore = n.refreshedAt, false
	n.lookAgain(heldSince)
	return moving
}

// noteObstacleTo says why a pair cannot switch, if that is known.
func (n *network) noteObstacleTo(p *pair, found verdict) {
	c, name, wanted := &n.change, p.node.Name, n.backends.wanted().Type
	switch next, _ := p.way(wanted); {
	case next.refusal != nil:
		c.noteObstacle("node %s cannot be reached over %s: %s", name, wanted, next.refusal)
	case found == blocked:
		c.noteObstacle("node %s answers over %s, but not over %s; %s", name, p.using, wanted, n.remedy())
	case found == silent && p.using != wanted:
		c.noteObstacle("node %s answers no ping over %s or %s; if it is up, let it answer pings from the pod network, and %s",
			name, p.using, wanted, n.remedy())
	}
}

// findWays works out which back ends can carry a peer's packets.
func (n *network) findWays(p *pair, peer cluster.Node) {
	p.node, p.change, p.ways = peer, cluster.ChangeOf(peer), nil
	for _, offer := range p.change.Offers {
		i := slices.IndexFunc(n.backends, func(own *backend) bool { return own.Type == offer.Type })
		if i < 0 {
			continue
		}
		w := way{backendType: offer.Type}
		for _, family := range n.host.Families {
			if peer.Ends.Of(family).Subnet.IsValid() {
				route, _, err := n.backends[i].path(peer.Over(offer), family)
				*w.links.Of(family), w.refusal = route.Link, cmp.Or(w.refusal, err)
			}
		}
		p.ways = append(p.ways, w)
	}
}

// remedy says what usually keeps the configured back end from working.
func (n *network) remedy() string {
	v4, v6 := n.tunnel.Families.V4.Port, n.tunnel.Families.V6.Port
	switch {
	case v4 == 0 && v6 == 0:
		return "let the network between the nodes carry packets with pods' addresses"
	case v4 != 0 && v6 != 0 && v4 != v6:
		return fmt.Sprintf("open UDP ports %d and %d both ways between the nodes", v4, v6)
	}
	return fmt.Sprintf("open UDP port %d both ways between the nodes", cmp.Or(v4, v6))
}

// peerLinks returns the names of the links by which peers' pods' packets may arrive.
func (n *network) peerLinks() []string {
	names, indexes := n.tunnel.DeviceNames(), map[int]bool{}
	if !slices.ContainsFunc(n.tunnel.All(), func(tunnel mesh.Tunnel) bool { return tunnel.Direct }) {
		return names
	}
	for _, p := range n.change.pairs {
		for _, w := range p.ways {
			indexes[w.links.V4] = true
		}
	}
	for index := range indexes {
		if found, err := net.InterfaceByIndex(index); err == nil {
			names = append(names, found.Name)
		}
	}
	return names
}

// advanceChange takes the steps that follow from a sync, after which the node is as given.
func (n *network) advanceChange(node *ledger.Node) {
	c, resized := &n.change, n.requestResize(node)
	if len(n.backends) == 1 {
		n.changeStatus.Store(nil)
		n.trialsDue.Store(nil)
		return
	}
	// The two directions between a pair of nodes may take different links for a while.
	filterErr := link.LoosenReversePath(n.peerLinks(), n.ledger)
	if filterErr != nil {
		c.noteObstacle("a strict rp_filter would drop packets during the change: %s", filterErr)
	}
	if n.trialsDue.Store(new(c.trials)); len(c.trials) > 0 {
		n.trials.Wake()
	}
	status := n.describeChange()
	n.changeStatus.Store(status)
	if c.stage == cluster.Preparing {
		if !resized || filterErr != nil || !sameTunnelRules(node, n.agent.Snapshot().InForce) {
			return
		}
		n.routes.Wake() // Trials may be due now.
	}
	if c.stage = cluster.Prepared; status.Former == 0 {
		c.stage = cluster.Switched
	}
	n.advertise()
	n.dropUnneeded()
}

func sameTunnelRules(a, b *ledger.Node) bool {
	return b != nil && a.MTU == b.MTU && slices.Equal(a.OpenPorts, b.OpenPorts) &&
		slices.Equal(a.Untranslated, b.Untranslated) && slices.Equal(a.Segments, b.Segments)
}

// dropUnneeded gives up the former back ends that no pair needs.
func (n *network) dropUnneeded() {
	unneeded := n.backends.formerTypes()
	for _, p := range n.change.pairs {
		unneeded = slices.DeleteFunc(unneeded, p.needs)
	}
	if !n.drained(unneeded) {
		return
	}
	slog.Info("no peer needs a former back end any more", "removing", unneeded, "keeping", n.backends.wanted().Type)
	n.dropBackends(unneeded)
	n.recordBackends()
	n.refreshedAt = time.Time{}
	n.routes.Wake()
}

// drainTime lets the packets arrive that are still on their way over a former back end, or queued for an agent that carries them.
const drainTime = time.Second

// drained reports whether the same back ends have been unneeded for that long. It has the job woken when they will have been.
func (n *network) drained(unneeded []string) bool {
	c := &n.change
	if !slices.Equal(unneeded, c.unneeded) {
		c.unneeded, c.unneededSince = unneeded, time.Now()
		time.AfterFunc(drainTime, n.routes.Wake)
	}
	return len(unneeded) > 0 && time.Since(c.unneededSince) >= drainTime
}

func (n *network) describeChange() *agentapi.BackendChange {
	status := &agentapi.BackendChange{From: n.backends.formerTypes(), To: n.backends.wanted().Type}
	var awaited, senders []string
	for _, p := range n.change.pairs {
		if slices.ContainsFunc(status.From, p.needs) {
			senders = append(senders, p.node.Name)
		}
		if p.using == "" {
			continue
		} else if status.Peers++; p.using != status.To {
			awaited = append(awaited, p.node.Name)
		}
		if p.using != "wireguard" {
			status.Unencrypted++
		}
	}
	// The other peers usually wait for the same nodes as this one, so they are named only when it waits for no others.
	if status.Former = len(awaited); status.Former == 0 {
		awaited = senders
	}
	first := func(all []string) []string { return slices.Sorted(slices.Values(all))[:min(len(all), maxNamed)] }
	status.Awaited, status.FirstAwaited, status.Obstacles = len(awaited), first(awaited), first(n.change.obstacles)
	return status
}

var (
	changingGauge = prometheus.NewDesc("cleat_backend_changing",
		"1 while the node runs a former back end beside the configured one.", nil, nil)
	formerPeersGauge = prometheus.NewDesc("cleat_peers_on_former_backend",
		"Other nodes that are sent packets over a former back end.", nil, nil)
)

func (n *network) scrapeChange(out chan<- prometheus.Metric) {
	if n.view.Load() != nil {
		status := loaded(&n.changeStatus)
		out <- agent.Gauge(changingGauge, min(len(status.From), 1))
		out <- agent.Gauge(formerPeersGauge, status.Former)
	}
}
