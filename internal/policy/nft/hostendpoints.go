package nft

import (
	"maps"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// Each stage of host endpoints has a base chain with its exceptions, while some policy needs it. That chain never changes.
// It ends in a map, which leads to a chain that picks the link's policies, so that one element switches all the rules.

// linkChain is the policies of one link at one stage.
type linkChain struct {
	link  string
	chain *object
}

// hostSides returns every side that a host endpoint has.
func hostSides(trial bool) (sides []side) {
	for _, stage := range policy.Stages {
		for _, d := range policy.Directions {
			if stage != policy.PreDNAT || d == policy.Ingress {
				sides = append(sides, side{direction: d, trial: trial, stage: stage})
			}
		}
	}
	return sides
}

// HostDenial is a reason for which a host endpoint denies packets.
type HostDenial struct {
	Stage     policy.Stage
	Direction policy.Direction
}

// HostDenials has them by the names that the log and DeniedChain use.
func HostDenials() map[string]HostDenial {
	all := map[string]HostDenial{}
	for _, s := range hostSides(false) {
		all[s.reason()] = HostDenial{s.stage, s.direction}
	}
	return all
}

// updateHostEndpoints adds to a change what updates the rules of this node's host endpoints.
// See interfaceRules.replace for release.
func (c *Compiler) updateHostEndpoints(cluster *policy.Cluster, change *ruleset.Change) (release func()) {
	var now interfaceRules
	byLink := cluster.HostEndpointsByLink()
	sides := hostSides(false)
	// A trial at one stage changes what reaches the next, so all are judged again.
	if slices.ContainsFunc(sides, func(s side) bool {
		return slices.ContainsFunc(slices.Collect(maps.Values(byLink)), func(e *policy.HostEndpoint) bool {
			return cluster.HostSelection(e, s.stage, s.direction).HasTrial()
		})
	}) {
		sides = append(sides, hostSides(true)...)
	}
	for _, s := range sides {
		named, others := c.linkChains(cluster, byLink, s)
		if len(named) == 0 && others == nil {
			continue
		}
		now.uses = append(now.uses, hostHooks(c.settings, s))
		now.switchTo(hostMap(s), byLinkName(s, named, others))
		if s.stage == policy.Forwarded && s.direction == policy.Ingress {
			numbers := arrivals(cluster, byLink)
			now.switchTo(arrivalMap(s), noteArrival(numbers))
			now.switchTo(proxiedMap(s), byArrival(s, numbers, named, others))
		}
	}
	if len(byLink) > 0 {
		now.uses = append(now.uses, tunnelPeers(c.settings))
		for _, r := range cluster.TunnelPeers() {
			now.put(interval(tunnelPeersSet(kernel.FamilyOf(r.First)), r))
		}
	}
	return c.hosts.replace(now, c.objects, change)
}

// linkChains returns the chains of the links that need their own, in order, and the chain of all other links.
// A nil chain accepts.
func (c *Compiler) linkChains(cluster *policy.Cluster, byLink map[string]*policy.HostEndpoint, s side) (
	named []linkChain, others *object,
) {
	chainOf := func(e *policy.HostEndpoint) *object {
		selection := cluster.HostSelection(e, s.stage, s.direction).With(s.trial)
		if !selection.CanDeny(s.direction) {
			return nil
		}
		return c.hostChain(selection, s)
	}
	all := byLink[policy.AllLinks]
	others = chainOf(all)
	for _, link := range slices.Sorted(maps.Keys(byLink)) {
		if e := cluster.Judging(byLink[link], all, s.stage, s.trial); e == all {
			continue
		} else if chain := chainOf(e); chain != nil || others != nil {
			named = append(named, linkChain{link, chain})
		}
	}
	return named, others
}

// hostChain returns the chain that gives a verdict by all of an endpoint's policies.
func (c *Compiler) hostChain(selection policy.Selection, s side) *object {
	strict, lenient := c.translator.selection(selection, s), selection.ForRescue(s.stage, s.direction)
	if lenient == nil {
		return strict
	}
	f, rescue := fragment{id: []byte(s.reason())}, c.translator.selection(lenient, s)
	for i, match := range s.toPorts(c.settings.Host.Rescue) {
		f.branch(strconv.Itoa(i), match, rescue)
	}
	f.branch("rest", nil, strict)
	return f.chain("rescue", s.reason())
}

// switchTo leads every packet that reaches a stage's map to a chain.
func (r *interfaceRules) switchTo(set ruleset.Name, chain *object) {
	r.uses = append(r.uses, chain)
	for _, family := range kernel.Families {
		r.put(ruleset.Element{Set: set, Key: ruleset.Key([]byte{byte(family)}), Chain: chain.name})
	}
}

// branch adds a rule that gives the packets of a match the verdict of a chain. id stands for the match.
func (f *fragment) branch(id string, match stmt.Clause, chain *object) {
	if chain == nil {
		f.add(fragment{id: []byte(hashed(id)), rules: []stmt.Clause{rule(match, stmt.Accept)}})
		return
	}
	f.add(fragment{id: []byte(hashed(id, chain.name)), rules: []stmt.Clause{rule(match, stmt.Goto(chain.name))}, uses: []*object{chain}})
}

// hostLink is the link by which a direction's packets pass a host endpoint.
func hostLink(d policy.Direction) stmt.Field { return lookup{inside: true}.link(d) }

func byLinkName(s side, named []linkChain, others *object) *object {
	f := fragment{id: []byte(s.reason())}
	for _, one := range named {
		f.branch(one.link, hostLink(s.direction).Equals(stmt.LinkName(one.link)), one.chain)
	}
	f.branch(policy.AllLinks, nil, others)
	return f.chain("links", s.reason())
}

// arrivals numbers the links for the packets that IPVS forwards. Those leave by the output hook, which does not know where
// they came from, so the number goes into their mark before IPVS takes them. Links with the same policies share one, and those
// with the policies of the endpoint for all links have none.
func arrivals(cluster *policy.Cluster, byLink map[string]*policy.HostEndpoint) map[string]int {
	policiesOf := func(link string) policy.Selection {
		return cluster.HostSelection(byLink[link], policy.Forwarded, policy.Ingress)
	}
	numbers, distinct := map[string]int{}, []policy.Selection{policiesOf(policy.AllLinks)}
	for _, link := range slices.Sorted(maps.Keys(byLink)) {
		own := policiesOf(link)
		number := slices.IndexFunc(distinct, func(other policy.Selection) bool { return slices.Equal(own, other) })
		if number < 0 {
			number, distinct = len(distinct), append(distinct, own)
		}
		if number > 0 {
			numbers[link] = min(number, lastArrival)
		}
	}
	return numbers
}

// noteArrival returns the chain that marks a packet with its link's number.
func noteArrival(numbers map[string]int) *object {
	f := fragment{id: []byte(hashed(numbers))}
	for _, link := range slices.Sorted(maps.Keys(numbers)) {
		f.rules = append(f.rules,
			rule(stmt.InputLink.Equals(stmt.LinkName(link)), stmt.SetMarkBits(arrivalMark(numbers[link]), arrivalMask), stmt.Accept))
	}
	f.rules = append(f.rules, rule(stmt.SetMarkBits(0, arrivalMask), stmt.Accept))
	return f.chain("arrival", "")
}

// byArrival is byLinkName by those numbers. The links for which none was left are denied.
func byArrival(s side, numbers map[string]int, named []linkChain, others *object) *object {
	f, done := fragment{id: []byte(s.reason())}, map[int]bool{0: true}
	for _, one := range named {
		number := numbers[one.link]
		if match := stmt.Mark.Is(arrivalMark(number), arrivalMask); done[number] {
			continue
		} else if done[number] = true; number == lastArrival {
			f.add(fragment{id: []byte("rest"), rules: []stmt.Clause{rule(match, s.deny())}})
		} else {
			f.branch(strconv.Itoa(number), match, one.chain)
		}
	}
	f.branch(policy.AllLinks, nil, others)
	return f.chain("proxied", s.reason())
}
