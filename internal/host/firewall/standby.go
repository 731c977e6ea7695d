package firewall

import (
	"slices"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Promote gives each port to an attachment that is on standby for it. The previous holder then goes on standby.
func (f *Firewall) Promote(winners map[ledger.Claim]ledger.Tag) error {
	return f.change(quickCheck, nil, func(s *session, _ bool) error {
		for claim, tag := range winners {
			// It may have been deleted since it was chosen.
			if holders := s.claims.holders(claim); slices.Contains(holders, tag) {
				s.claims.set(claim, append([]ledger.Tag{tag}, without(holders, tag)...))
			}
		}
		return s.rebuild(nil, "")
	})
}
