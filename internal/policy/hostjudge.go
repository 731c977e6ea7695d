package policy

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Passage is a connection's way into, through or out of one node.
type Passage struct {
	Node string
	// In and Out are the links by which it arrives and leaves. One is empty if the node itself is that end.
	In, Out string
	// FromPod and ToPod say that those links are pods'.
	FromPod, ToPod bool
	// Dialled is the flow before the node has translated its destination, and DialledOut the link that it would have left by.
	Flow, Dialled agentapi.Flow
	DialledOut    string
}

// JudgePassage returns a ruling for each direction in which the node has something to say about a connection.
func (c *Cluster) JudgePassage(p Passage, settings Settings) (all []agentapi.HostRuling) {
	for _, d := range []Direction{Ingress, Egress} {
		ruling, trial := c.passDirection(p, d, settings, false), c.passDirection(p, d, settings, true)
		if trial.Allowed != ruling.Allowed {
			ruling.Trial, ruling.HostEndpoint = &trial.Ruling, cmp.Or(ruling.HostEndpoint, trial.HostEndpoint)
		}
		if ruling.HostEndpoint != "" || !ruling.Allowed {
			all = append(all, ruling)
		}
	}
	return all
}

// passDirection follows the stages of one direction until one decides.
func (c *Cluster) passDirection(p Passage, d Direction, settings Settings, trial bool) agentapi.HostRuling {
	link, pod, stages := p.In, p.FromPod, []Stage{Untracked, PreDNAT, Terminating}
	if d == Egress {
		link, pod, stages = p.Out, p.ToPod, []Stage{Untracked, Terminating}
	}
	if forwarded := p.In != "" && p.Out != ""; forwarded && d == Egress {
		stages = []Stage{Forwarded}
	} else if forwarded {
		stages[2] = Forwarded
	}
	result := agentapi.HostRuling{Node: p.Node, Direction: string(d), Ruling: agentapi.Ruling{Allowed: true}}
	if p.FromPod && p.Out == "" && d == Ingress && settings.Host.DenyFromPods {
		result.Ruling = agentapi.Ruling{Reason: "FelixConfiguration's defaultEndpointToHostAction is Drop"}
		return result
	} else if link == "" || link == "lo" || settings.Host.SkipIPv6 && p.Flow.From.Address.Is6() {
		return result
	}
	for _, stage := range stages {
		flow, link := p.Flow, link
		if stage.Early() {
			flow = p.Dialled
		}
		if stage == Untracked && d == Egress {
			link = cmp.Or(p.DialledOut, link)
		} else if pod && (stage == Untracked || stage == Terminating) {
			continue
		}
		ruling, final := c.RuleAt(p.Node, link, stage, d, flow, settings, trial)
		if ruling.HostEndpoint != "" {
			result = ruling
		}
		if final {
			break
		}
	}
	return result
}

// RuleAt returns what one stage of a node's link says about a packet, and whether that is final. The ruling names no endpoint
// if the link has none there.
func (c *Cluster) RuleAt(node, link string, stage Stage, d Direction, flow agentapi.Flow, settings Settings, trial bool) (
	result agentapi.HostRuling, final bool,
) {
	byLink := c.endpointsOn(node)
	e := c.Judging(byLink[link], byLink[AllLinks], stage, trial)
	selection := c.HostSelection(e, stage, d).With(trial)
	result = agentapi.HostRuling{Node: node, Stage: string(stage), Direction: string(d), Ruling: agentapi.Ruling{Allowed: true}}
	if e == nil || len(selection) == 0 && stage.Early() {
		return result, false
	}
	result.HostEndpoint = e.Name
	if result.Reason = c.exception(stage, d, flow, settings); result.Reason != "" {
		return result, !stage.Early()
	} else if len(selection) == 0 {
		result.Reason = fmt.Sprintf("no policy with applyOnForward selects it for %s", d)
		return result, true
	}
	if lenient := selection.ForRescue(stage, d); lenient != nil && settings.Host.Rescue.has(stage, d, flow) {
		selection = lenient
	}
	result.Ruling = c.explain(selection, flow, d)
	result.Isolating = slices.DeleteFunc(result.Isolating, func(name string) bool { return name == e.Profile.String() })
	switch decided := c.decide(selection, flow, d, starting); {
	case decided.by.policy.Policy == e.Profile:
		result.Reason, result.Policy, result.Rule = "no policy decides, and the profile "+e.Profile.Name+" allows it", "", 0
	case len(decided.isolating) > 0 && decided.isolating[0].Policy == e.Profile:
		result.Reason = "no policy decides, and the endpoint has no profile that allows it"
	case stage == Untracked && result.Allowed && decided.by.Rule != nil:
		result.Reason += "; it is not tracked, so its replies need a rule of their own"
	}
	return result, !stage.Early() || !result.Allowed || result.Policy != ""
}

// exception says why no policy applies to a packet at a stage, if that is so.
func (c *Cluster) exception(stage Stage, d Direction, flow agentapi.Flow, settings Settings) string {
	_, peer := d.ends(flow)
	tunnel := settings.IPIP && peer.Is4() && ProtocolNumber(flow) == unix.IPPROTO_IPIP ||
		flow.Protocol == ledger.UDP && slices.Contains(settings.TunnelPorts, flow.Port)
	switch {
	case stage == Forwarded:
	case settings.Host.Failsafe.has(stage, d, flow):
		return "it is a failsafe port"
	case stage == Terminating && tunnel && c.hosts.tunnelPeers.Contains(peer):
		return "it is a tunnel between nodes"
	}
	return ""
}

// nodeOf names the node that has an address, or that has the pod with it.
func (x Explainer) nodeOf(addr netip.Addr) (node string, isPod bool) {
	if h := x.At(addr); h.IsPod() {
		return h.candidates[0].Node, true
	} else if endpoints := x.hosts.at[addr]; len(endpoints) > 0 && !x.Own(addr) {
		return endpoints[0].Node, false
	}
	return x.NodeAt(addr), false
}

// linkBetween returns the link by which a node reaches the other end of a connection. Another node's routes cannot be seen.
// There it is the link that has the connection's own address, or failing that the node's, unless a tunnel is in the way.
func (x Explainer) linkBetween(node string, own, other netip.Addr) string {
	if node == x.node && other.IsValid() {
		return cmp.Or(x.LinkTo(other), AllLinks)
	}
	near := []netip.Addr{own, x.addressOf(node, kernel.FamilyOf(own))}
	if x.At(own).IsPod() && x.Tunnelled(own) {
		near = nil
	}
	links := x.linksOf(node)
	for _, addr := range near {
		for _, link := range slices.Sorted(maps.Keys(links)) {
			if slices.Contains(links[link], addr) {
				return link
			}
		}
	}
	return AllLinks
}

// withHosts adds the rulings of the nodes on a connection's way. If front is valid, the node entry translates that address.
func (x Explainer) withHosts(e agentapi.Explanation, entry string, front netip.AddrPort) agentapi.Explanation {
	if len(x.hosts.byName) == 0 && !x.Settings.Host.DenyFromPods || e.From.Address == e.To.Address {
		return e
	}
	home, fromPod := x.nodeOf(e.From.Address)
	last, toPod := x.nodeOf(e.To.Address)
	flow := e.Flow
	if front.IsValid() {
		flow.To, flow.Port = x.End(front.Addr()), front.Port()
	}
	// A connection to another node's port can come back to its own node.
	way := slices.Compact([]string{home, cmp.Or(entry, home), last})
	for i, node := range way {
		starts, ends := i == 0, i == len(way)-1
		p := Passage{Node: node, Dialled: flow, FromPod: fromPod && starts, ToPod: toPod && ends}
		if node == entry {
			flow.To, flow.Port = e.To, e.Port
		}
		p.Flow = flow
		from, to := flow.From.Address, flow.To.Address
		if p.FromPod {
			p.In = AllLinks
		} else if !starts {
			p.In = x.linkBetween(node, p.Dialled.To.Address, from)
		}
		if p.ToPod {
			p.Out = AllLinks
		} else if !ends {
			p.Out = x.linkBetween(node, from, to)
		}
		if p.In == "" && p.Dialled.To.Address != to {
			p.DialledOut = x.linkBetween(node, from, p.Dialled.To.Address)
		}
		if node != "" {
			e.Hosts = append(e.Hosts, x.JudgePassage(p, x.Settings)...)
		}
		if node == entry && e.Masqueraded.IsValid() {
			flow.From = x.End(e.Masqueraded)
		} else if p.FromPod && x.Masquerades(to) {
			flow.From = x.End(cmp.Or(x.addressOf(home, kernel.FamilyOf(from)), from))
		}
	}
	e.Allowed = e.Allowed && !slices.ContainsFunc(e.Hosts, func(r agentapi.HostRuling) bool { return !r.Allowed })
	return e
}
