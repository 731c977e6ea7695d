package model

import (
	"slices"
	"strings"
)

func isFelixChain(name string) bool { return strings.HasPrefix(name, FelixPrefix) }

// ofCluster reports whether a chain belongs to one of the cluster's programs, and so is no part of the host's own firewall.
func ofCluster(name string) bool {
	return Ours(name) || isFelixChain(name) || strings.HasPrefix(name, kubePrefix)
}

// HostDenies reports whether the host's own rules can drop any packet that enters a base chain. A long chain is assumed to.
func (t Table) HostDenies(name string) bool {
	for queue, i := []string{name}, 0; i < len(queue); i++ {
		if chain := t[queue[i]]; chain != nil && (chain.PolicyDrop || chain.IsLong()) {
			return true
		}
		for _, rule := range t.Rules(queue[i]) {
			if target := rule.Verdict; target == Drop {
				return true
			} else if t[target] != nil && !ofCluster(target) && !slices.Contains(queue, target) {
				queue = append(queue, target)
			}
		}
	}
	return false
}

// HostRulesStart returns the index in a base chain at which the host's own rules begin. It is never before the jump to Felix's
// chain, whose policy an accept must not bypass during a takeover, unless that jump is not reached.
func (t Table) HostRulesStart(name string) (index int) {
	end, _ := t.CatchAll(name)
	for i, rule := range t.Rules(name)[:end] {
		if isFelixChain(rule.Verdict) || i == index && ofCluster(rule.Verdict) {
			index = i + 1
		}
	}
	return index
}
