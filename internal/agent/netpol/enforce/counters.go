// Package enforce is what NetworkPolicy reads from the kernel and changes there besides its rules: counters, conntrack entries and the log.
package enforce

import (
	"errors"

	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// CountUnassigned counts the connections with addresses of the node's that no attachment had, since the last whole load.
func CountUnassigned(tables *ruleset.Tables) (uint64, error) {
	return tables.Counted(ruleset.Name{Text: policy.VacantChain})
}

// Denied returns the packets that were denied for a reason, since the last whole load.
func Denied(reason string) (uint64, error) {
	var tables ruleset.Tables
	defer tables.Close()
	routed, routedErr := tables.Counted(ruleset.Name{Text: policy.DeniedChain(reason)})
	bridged, err := tables.Counted(ruleset.Name{Bridge: true, Text: policy.DeniedChain(reason)})
	return routed + bridged, errors.Join(routedErr, err)
}
