package nft

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/policy"
)

// side is one direction of the rules. On the trial side, the policies on trial count too, and a denial is only reported.
type side struct {
	direction policy.Direction
	trial     bool
	// stage is set for the rules of host endpoints.
	stage policy.Stage
}

// reason is the prefix of its denied packets in the log.
func (s side) reason() string {
	reason := string(s.direction)
	if s.stage != "" {
		reason = strings.ReplaceAll(string(s.stage), "-", "") + "_" + reason
	}
	if s.trial {
		return TrialPrefix + reason
	}
	return reason
}

func (s side) deny() stmt.Clause { return stmt.Goto(DeniedChain(s.reason())) }

// fragment is some rules for the chain of a tier, and the objects that they refer to.
type fragment struct {
	// id stands for its content.
	id    []byte
	rules []stmt.Clause
	uses  []*object
	// passes says that some of its rules return from that chain.
	passes bool
}

func (f *fragment) add(more fragment) {
	f.id, f.passes = append(f.id, more.id...), f.passes || more.passes
	f.rules, f.uses = append(f.rules, more.rules...), append(f.uses, more.uses...)
}

// chain puts a fragment's rules in a chain of their own.
func (f fragment) chain(kind, comment string) *object {
	return chainObject(kind+"_"+hashOf(f.id), comment, f.rules, f.uses)
}

func jumpTo(chain *object) fragment {
	return fragment{id: []byte(chain.name), rules: []stmt.Clause{stmt.Jump(chain.name)}, uses: []*object{chain}}
}

// translator turns the policies that select a pod into chains.
type translator struct {
	families []kernel.Family
	snooping policy.Snooping
	// fragments caches the rules of each policy that has selected a pod of this node.
	fragments map[fragmentKey]fragment
}

type fragmentKey struct {
	policy.Selected
	side
}

// forgetOld drops the policies that the cluster no longer has.
func (t translator) forgetOld(cluster *policy.Cluster) {
	maps.DeleteFunc(t.fragments, func(key fragmentKey, _ fragment) bool { return cluster.Policy(key.ID) != key.Policy })
}

// selection returns the chain that gives a final verdict by all of a pod's policies.
func (t translator) selection(selection policy.Selection, s side) *object {
	var whole fragment
	for tier, policies := range selection.Tiers() {
		var own fragment
		for _, one := range policies {
			own.add(t.policy(one, s))
		}
		if tier.Default == policy.Deny {
			own.add(fragment{id: []byte(s.reason()), rules: []stmt.Clause{s.deny()}})
		}
		if own.passes {
			whole.add(jumpTo(own.chain("tier", fmt.Sprintf("tier %.110s", tier.Name))))
		} else if whole.add(own); tier.Default == policy.Deny {
			return whole.chain(string(s.direction), "")
		}
	}
	whole.add(fragment{id: []byte("accept"), rules: []stmt.Clause{stmt.Accept}})
	return whole.chain(string(s.direction), "")
}

// policy returns one direction of a policy. Its Allow and Deny rules are in chains that every pod shares. A chain can return
// only to its caller, so a Pass rule must stand in the tier's own chain.
func (t translator) policy(selected policy.Selected, s side) fragment {
	whole, known := t.fragments[fragmentKey{selected, s}]
	if known {
		return whole
	}
	var run fragment
	endRun := func() {
		if len(run.rules) > 0 {
			run.id = append(run.id, selected.String()...)
			whole.add(jumpTo(run.chain("policy", fmt.Sprintf("%s of %.110s", s.direction, selected.Policy))))
		}
		run = fragment{}
	}
	for check := range selected.Checks(s.direction) {
		if check.Action == policy.Log {
			run.add(t.logRule(check, selected.ID, s))
		} else if next := t.check(check, s); next.passes {
			endRun()
			whole.add(next)
		} else {
			run.add(next)
		}
	}
	endRun()
	t.fragments[fragmentKey{selected, s}] = whole
	return whole
}

// match is the start of a rule. Without a family, it holds for both.
type match struct {
	family kernel.Family
	clause stmt.Clause
}

// check returns the rules for one test.
func (t translator) check(check policy.Check, s side) fragment {
	verdicts := map[policy.Action]stmt.Clause{policy.Allow: s.allow(), policy.Deny: s.deny(), policy.Pass: stmt.Leave}
	return t.rules(check, s, verdicts[check.Action])
}

// rules returns the rules that give a verdict to the packets that pass a test.
func (t translator) rules(check policy.Check, s side, verdict stmt.Clause) fragment {
	ports := fragment{id: []byte(hashed(check.Ports, check.Action, check.Needs, s.reason()))}
	f := fragment{id: []byte(hashed(check.Peers, check.Rest, ports.id)), passes: check.Action == policy.Pass}
	peers := t.peers(check, s.direction, &f)
	if check.Family != 0 || check.Protocol != 0 || len(check.Conditions) > 0 {
		f.id = append(f.id, hashed(check.Family, check.Protocol, check.Conditions)...)
		peers = both(t.conditions(check, &f), peers)
	}
	portMatches := t.ports(check, s.direction, &ports)
	// A chain of their own keeps peers and ports from multiplying.
	if len(check.Peers) > 0 && len(check.Ports) > 1 && !f.passes && check.Action != policy.Log {
		ports.rules = product([]match{{}}, portMatches, verdict)
		chain := ports.chain("ports", "")
		f.rules, f.uses = product(peers, []match{{}}, stmt.Jump(chain.name)), append(f.uses, chain)
	} else {
		f.rules, f.uses = product(peers, portMatches, verdict), append(f.uses, ports.uses...)
	}
	return f
}

// product returns a rule for each pair of matches that a packet can meet together. The port comes first, since to compare
// it costs less than to look up the peer.
func product(peers, ports []match, verdict stmt.Clause) (rules []stmt.Clause) {
	for _, peer := range peers {
		for _, port := range ports {
			switch family := cmp.Or(peer.family, port.family); {
			case family == 0:
				rules = append(rules, rule(port.clause, peer.clause, verdict))
			case cmp.Or(port.family, family) == family:
				rules = append(rules, rule(stmt.IsFamily(family), port.clause, peer.clause, verdict))
			}
		}
	}
	return rules
}

// members returns a match for each family, for the packets whose fields are in a group.
func (t translator) members(g group, kind string, f *fragment, fields func(kernel.Family) []stmt.Field) (all []match) {
	f.uses = append(f.uses, g.object(kind, t.families))
	for _, family := range t.families {
		all = append(all, match{family, stmt.MemberOf(g.sets.Of(family).Text, fields(family)...)})
	}
	return all
}

// unidentified returns a match for each family, for an address of the pod network whose holder is not known.
func (t translator) unidentified(f *fragment, end policy.End) (all []match) {
	g := group{Identified: true}
	f.uses = append(f.uses, g.object("identified", t.families))
	for _, family := range t.families {
		all = append(all, match{family, rule(stmt.NotMemberOf(g.sets.Of(family).Text, addressOf(end, family)),
			stmt.MemberOf(podNetworkSet(family).Text, addressOf(end, family)))})
	}
	return all
}

// peers returns a match for each way to be one of a rule's peers.
func (t translator) peers(check policy.Check, d policy.Direction, f *fragment) []match {
	if len(check.Peers) == 0 {
		return []match{{}}
	}
	// With a set for each selector, policies can share it. But a Pass rule is repeated for each port and set, and older kernels
	// check a rule's chain of ports once for each set. So a Pass rule has only one, and so has a rule with many selectors.
	const mostSets = 4
	together, selectors := 1, 0
	for _, peer := range check.Peers {
		if peer.Pods != nil {
			selectors++
		}
	}
	if check.Action == policy.Pass || selectors > mostSets {
		together = len(check.Peers)
	}
	wanted := group{Needs: check.Needs, OnlyDoubtful: check.Rest, Restricts: check.Action != policy.Allow}
	return append(t.addresses(check.Peers, d.Opposite().Own(), wanted, together, f), t.domains(check.Peers, f)...)
}

// addresses returns a match for each way in which an end's address can be one of some peers'. wanted says how certainly, and
// together how many selectors of pods share a set.
func (t translator) addresses(peers []policy.Peer, end policy.End, wanted group, together int, f *fragment) (all []match) {
	key := func(family kernel.Family) []stmt.Field { return []stmt.Field{addressOf(end, family)} }
	var pods, nodes []policy.Peer
	var ranges []policy.Range
	for _, peer := range peers {
		switch ranges = append(ranges, peer.Ranges...); {
		case peer.Pods != nil:
			pods = append(pods, peer)
		case peer.Nodes != nil:
			nodes = append(nodes, peer)
		case peer.Sets != nil:
			all = append(all, t.inSets(*peer.Sets, wanted, f, key)...)
		}
	}
	for wanted.Peers = range slices.Chunk(pods, max(together, 1)) {
		all = append(all, t.members(wanted, "pods", f, key)...)
	}
	if len(pods) > 0 && wanted.Needs == policy.Maybe {
		all = append(all, t.unidentified(f, end)...)
	}
	if len(nodes) > 0 {
		all = append(all, t.members(group{Peers: nodes, Needs: policy.Yes, Restricts: wanted.Restricts}, "nodes", f, key)...)
	}
	// To compare an address with one range costs much less than to look it up.
	if len(ranges) == 1 {
		if r, family := ranges[0], kernel.FamilyOf(ranges[0].First); slices.Contains(t.families, family) {
			all = append(all, match{family, addressOf(end, family).Between(r.First.AsSlice(), r.Last.AsSlice())})
		}
	} else if len(ranges) > 0 {
		fixed, sets := rangesObject(ranges, t.families)
		f.uses = append(f.uses, fixed)
		for _, family := range t.families {
			if set := sets.Of(family).Text; set != "" {
				all = append(all, match{family, stmt.MemberOf(set, addressOf(end, family))})
			}
		}
	}
	return all
}

// ports returns a match for each way to be one of a rule's ports.
func (t translator) ports(check policy.Check, d policy.Direction, f *fragment) (all []match) {
	if len(check.Ports) == 0 {
		return []match{{}}
	}
	key := func(family kernel.Family) []stmt.Field {
		return []stmt.Field{stmt.Destination(family), stmt.DestinationPort}
	}
	for _, port := range check.Ports {
		protocol := stmt.IsProtocol(port.Protocol.Number())
		switch {
		case port.Protocol.Number() == 0:
		case port.Name != "":
			servers := t.members(group{Port: port, Needs: check.Needs, OnlyHere: d == policy.Ingress,
				Restricts: check.Action != policy.Allow}, "port", f, key)
			if check.Needs == policy.Maybe {
				servers = append(servers, t.unidentified(f, policy.Destination)...)
			}
			for _, server := range servers {
				all = append(all, match{server.family, rule(protocol, server.clause)})
			}
		case port.First != 0:
			all = append(all, match{clause: rule(protocol, stmt.DestinationPort.Between(stmt.Port(port.First), stmt.Port(port.Last)))})
		default:
			all = append(all, match{clause: protocol})
		}
	}
	return all
}
