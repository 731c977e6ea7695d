package netpol

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy"
)

// dnsName matches a name with a dot in it or after it. Its last label has a letter, so a mistyped address is no name.
var dnsName = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(([a-z0-9_-]{1,63}\.)+[a-z][a-z0-9-]{0,62}\.?|[a-z][a-z0-9-]{0,62}\.)$`)
})

// domainOf returns a word as a DNS name, unless it is none or can only be a Service's. certain says that it cannot be a Service's.
func domainOf(word string) (name string, certain bool) {
	word = strings.ToLower(word)
	name = strings.TrimSuffix(word, ".")
	labels := strings.Split(name, ".")
	switch {
	case !dnsName().MatchString(word) || len(name) > 253:
		return "", false
	case len(labels) <= 2 || labels[2] != "svc":
		return name, len(labels) != 2 || name != word
	case inCluster(labels[3:]):
		return "", false
	}
	return name, false
}

// inCluster reports whether the labels after "svc" are the start of the usual cluster domain.
func inCluster(labels []string) bool {
	return len(labels) <= 2 && slices.Equal(labels, []string{"cluster", "local"}[:len(labels)])
}

// somewhere stands for an address that is not known. Only the widest ranges of a policy have these, which are for documentation.
var somewhere = []netip.Addr{netip.MustParseAddr("203.0.113.254"), netip.MustParseAddr("2001:db8:ffff::fffe")}

// explainName explains a client's connection to each address that it has under a name. If it has none, it explains what would
// happen once it had asked.
func (e *enforcer) explainName(x policy.Explainer, clients []agentapi.End, name string,
	question agentapi.Question) (all []agentapi.Explanation) {
	explain := func(addresses func(client netip.Addr) []netip.Addr) {
		for _, from := range clients {
			for _, addr := range addresses(from.Address) {
				if to := x.End(addr); addr.Is4() == from.Address.Is4() {
					to.Name = name
					all = append(all, x.Explain(question.Between(from, to)))
				}
			}
		}
	}
	if explain(func(client netip.Addr) []netip.Addr { return e.domains.snooper.Addresses(client, name) }); len(all) > 0 {
		return all
	}
	explain(func(netip.Addr) []netip.Addr { return somewhere })
	for i := range all {
		all[i].To, all[i].Note = agentapi.End{Name: name}, e.noteOn(x, all[i].From.Address)
	}
	return all
}

func (e *enforcer) noteOn(x policy.Explainer, client netip.Addr) string {
	const rest = ", so this is the verdict for a public address"
	switch h := x.At(client); {
	case !x.Selection(h, policy.Egress).HasDomains():
		return "No rule of the client's has a domain name, and its lookups are not recorded" + rest + "."
	case !h.Here:
		return "Only the client's own node knows its lookups" + rest + " that a trusted resolver has given it."
	case e.domains.resolversJob.Err() != nil:
		return fmt.Sprintf("The client has no current answer for this name%s that a trusted resolver has given it. But %s.",
			rest, e.domains.resolversJob.Err())
	}
	return "The client has no current answer for this name" + rest + " that a trusted resolver has given it."
}
