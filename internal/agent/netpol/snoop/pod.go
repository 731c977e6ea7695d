package snoop

import (
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// pod is all that is known of one pod's lookups.
type pod struct {
	addresses []netip.Addr
	exchanges exchanges
	cache     cache
	file      file
	// written has the pairs that the kernel has, each with the time when it got it.
	written map[pair]time.Time
	// unwanted has those that it is to lose once a load has ended.
	unwanted []pair
	// behind says that the kernel may lack some pairs. The pod's answers then wait in held.
	behind    bool
	held      []waiting
	heldSince time.Time
}

// pair is an element of a domain's set.
type pair struct {
	domain    string
	pod, addr netip.Addr
}

// rewriteAfter is the age at which a pair is written again, so that the kernel does not drop it within any TTL.
const rewriteAfter = nft.PairTimeout - MaxTTL - time.Hour

// domainsOf returns the domains that have sets, and stand for a name.
func domainsOf(name string, sets nft.Domains) (domains []string) {
	for domain := range policy.DomainsOf(name) {
		if _, loaded := sets.Numbers[domain]; loaded {
			domains = append(domains, domain)
		}
	}
	return domains
}

// pairs calls visit for each pair that lets the pod reach an address under some domains.
func (p *pod) pairs(domains []string, addr netip.Addr, visit func(pair)) {
	for _, own := range p.addresses {
		for _, domain := range domains {
			if own.Is4() == addr.Is4() {
				visit(pair{domain, own, addr})
			}
		}
	}
}

func (p *pod) has(one pair, now time.Time) bool {
	at, written := p.written[one]
	return written && now.Sub(at) < rewriteAfter
}

// missing returns the pairs that the kernel should have, and lacks.
func (p *pod) missing(sets nft.Domains, now time.Time) (all []pair) {
	seen := map[pair]bool{}
	for e := range p.cache.all() {
		if !e.expired {
			p.pairs(domainsOf(e.name, sets), e.addr, func(one pair) {
				if !p.has(one, now) && !seen[one] {
					all, seen[one] = append(all, one), true
				}
			})
		}
	}
	return all
}

// surplus returns the pairs that the kernel has only for some entries, which have expired or been removed.
func (p *pod) surplus(ended []*entry, sets nft.Domains) (all []pair) {
	// Thousands of names can have one address, so each address is looked at once.
	wanted := map[netip.Addr]map[string]bool{}
	for _, e := range ended {
		domains := domainsOf(e.name, sets)
		if len(domains) > 0 && wanted[e.addr] == nil {
			wanted[e.addr] = p.liveDomains(e.addr, sets)
		}
		domains = slices.DeleteFunc(domains, func(domain string) bool { return wanted[e.addr][domain] })
		p.pairs(domains, e.addr, func(one pair) { all = append(all, one) })
	}
	return all
}

func (p *pod) liveDomains(addr netip.Addr, sets nft.Domains) map[string]bool {
	live := map[string]bool{}
	for _, e := range p.cache.byAddress[addr] {
		if !e.expired {
			for _, domain := range domainsOf(e.name, sets) {
				live[domain] = true
			}
		}
	}
	return live
}

// releaseHeld lets the first of the held answers go on.
func (p *pod) releaseHeld(count int) {
	count = min(count, len(p.held))
	for _, answer := range p.held[:count] {
		answer.release(true)
	}
	p.held = slices.Clone(p.held[count:])
}
