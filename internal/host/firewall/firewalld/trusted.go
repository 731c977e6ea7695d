package firewalld

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// firewalld learns of a new zone only by a reload. That drops its runtime settings, puts whatever was staged in force, and in
// many releases flushes everybody's iptables rules, so it is left to the administrator. Until then the zone trusted forwards,
// and rich rules protect the host's own services.

// The priorities tell Cleat's rich rules there from the administrator's.
const (
	allowRule = `rule priority="32204"`
	finalRule = `rule priority="32205"`
)

var (
	ruleStart = regexp.MustCompile(`^rule( priority="[^"]*")?`)
	accepts   = regexp.MustCompile(` accept( limit .*)?$`)
)

func isOwnRule(rule string) bool {
	return strings.HasPrefix(rule, allowRule) || strings.HasPrefix(rule, finalRule)
}

// trustedRules returns rich rules for the zone trusted. They must refuse nothing to the zone's other members, so each either
// names its source or accepts, as the zone would anyway.
func (p Pods) trustedRules(host settings, sources []netip.Prefix) (rules []string) {
	for _, rule := range p.allowRules(host) {
		if len(sources) > 0 && host.Target != accept && accepts.MatchString(rule) {
			rules = append(rules, ruleStart.ReplaceAllString(rule, allowRule))
		}
	}
	for _, source := range sources {
		rules = append(rules, p.finalRules(host, source)...)
	}
	return rules
}

// marks reports whether a source of the zone trusted has a rule of Cleat's.
func (z *zone) marks(source string) bool {
	return slices.ContainsFunc(z.Rules, func(rule string) bool {
		return strings.HasPrefix(rule, finalRule) && strings.Contains(rule, fmt.Sprintf("source address=%q", source))
	})
}

// theirs returns the administrator's sources in the zone trusted: those that have no rule of Cleat's and are not in own.
func (z *zone) theirs(own []string) []string {
	return slices.DeleteFunc(slices.Clone(z.Sources),
		func(source string) bool { return z.marks(source) || slices.Contains(own, source) })
}

// trust makes these Cleat's only sources and rules in the zone trusted. If only the rules fail, as before firewalld 0.7, pods
// are still forwarded.
func (z *zone) trust(sources, rules, unmarked []string) (rulesErr, _ error) {
	sources, rules = append(z.theirs(unmarked), sources...), append(slices.DeleteFunc(slices.Clone(z.Rules), isOwnRule), rules...)
	rulesErr = z.setRules(union(z.Rules, rules))
	if err := z.setSources(sources); err != nil {
		return rulesErr, err
	}
	return errors.Join(rulesErr, z.setRules(rules)), nil
}

func union(a, b []string) []string {
	add, _ := kernel.Difference(a, b)
	return slices.Concat(a, add)
}
