package policy

import (
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// Lookup is a DNS name under which a trusted resolver has given a pod an address.
type Lookup struct {
	Name string
	// Expired says that it allows no new connection. Those that are open go on.
	Expired bool
}

// Lookups returns the names under which the pod at one address was given another, the latest first.
type Lookups func(pod, addr netip.Addr) []Lookup

// SetLookups sets the source of what this node's pods have looked up. Without one, no address has a name.
func (c *Cluster) SetLookups(lookups Lookups) { c.lookups = lookups }

// Resolver is a DNS server whose answers count.
type Resolver struct {
	Address netip.Addr
	// OfCluster says that it is the cluster's own, so the only pods that can answer for it are those of DNSNamespace. Any tenant
	// can have kube-proxy send the address to a pod of theirs, by listing it in a Service's externalIPs.
	OfCluster bool
}

// DNSNamespace has the cluster's DNS Service and its pods.
const DNSNamespace = "kube-system"

// SetResolvers replaces the DNS servers whose answers count.
func (c *Cluster) SetResolvers(resolvers []Resolver) {
	if !slices.Equal(c.resolvers, resolvers) {
		c.resolvers, c.changes.Networks = resolvers, true
	}
}

// Resolvers returns those servers.
func (c *Cluster) Resolvers() []Resolver { return c.resolvers }

// DomainsOf returns each way in which a peer's Domains can stand for a name: the name itself, and its wildcards.
func DomainsOf(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for more := yield(name); more; more = more && yield("*."+name) {
			_, name, more = strings.Cut(name, ".")
		}
	}
}

// matchNames reports whether any of the peer's domains stands for any of the names.
func (p Peer) matchNames(names []string) Match {
	return matchOf(slices.ContainsFunc(p.Domains, func(domain string) bool {
		suffix, wild := strings.CutPrefix(domain, "*")
		return slices.ContainsFunc(names, func(name string) bool { return name == domain || wild && strings.HasSuffix(name, suffix) })
	}))
}

// HasDomains reports whether any of its egress rules names a domain.
func (s Selection) HasDomains() bool {
	return slices.ContainsFunc(s, func(one Selected) bool {
		return slices.ContainsFunc(one.Rules[Egress], func(r Rule) bool {
			return slices.ContainsFunc(r.Peers, func(p Peer) bool { return p.Domains != nil })
		})
	})
}

// stage says whether a connection is about to start, or has started.
type stage bool

const (
	starting stage = false
	started  stage = true
)

// namesOf returns the names that count for a connection's server. That includes the one in the flow, if it has any.
func (c *Cluster) namesOf(flow agentapi.Flow, d Direction, at stage) (names []string) {
	if d != Egress {
		return nil
	} else if flow.To.Name != "" {
		names = append(names, flow.To.Name)
	}
	if c.lookups != nil {
		for _, lookup := range c.lookups(flow.From.Address, flow.To.Address) {
			if at == started || !lookup.Expired {
				names = append(names, lookup.Name)
			}
		}
	}
	return names
}

// doubtAboutNames returns what to add to the reason for a denial, if a rule with domains may have something to do with it.
func (c *Cluster) doubtAboutNames(selection Selection, flow agentapi.Flow, d Direction) string {
	switch {
	case d != Egress || flow.To.Name != "" || !selection.HasDomains():
	case !c.decide(selection, flow, d, started).denied:
		return "; a rule allows the name that it had the address under, but that answer has expired"
	case !c.At(flow.From.Address).Here:
		return "; only its own node knows whether it has the address under a name that a rule allows"
	}
	return ""
}

// Owner returns a word for the pod that has an address of this node's. No later holder of the address has the same word, and a
// restart of the agent does not change it.
func (c *Cluster) Owner(addr netip.Addr) string {
	if l := c.attached[addr]; l != nil && l.Pod.UID != "" {
		return l.Pod.String() + "/" + l.Pod.UID
	} else if l != nil {
		return l.Pod.String() + "/" + l.Created.UTC().String()
	}
	var words []string
	for _, one := range c.At(addr).candidates {
		words = append(words, one.String()+"/"+one.UID)
	}
	return strings.Join(words, " ")
}
