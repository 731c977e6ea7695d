// Package enforce reads and changes the kernel's state that NetworkPolicy needs besides its rules:
// counters, conntrack entries, neighbour entries and the log of denied packets.
package enforce

import (
	"errors"

	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// CountUnassigned returns how many connections since the last full load had an address of the node's subnets that no attachment had.
func CountUnassigned(tables *ruleset.Tables) (uint64, error) {
	return tables.Counted(ruleset.Name{Text: nft.VacantChain})
}

// Denied returns how many packets were denied for a reason since the last full load.
func Denied(reason string) (uint64, error) {
	var tables ruleset.Tables
	defer tables.Close()
	routed, routedErr := tables.Counted(ruleset.Name{Text: nft.DeniedChain(reason)})
	bridged, err := tables.Counted(ruleset.Name{Bridge: true, Text: nft.DeniedChain(reason)})
	return routed + bridged, errors.Join(routedErr, err)
}
