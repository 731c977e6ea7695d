package nft

import (
	"fmt"

	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/policy"
)

// LogRulePrefix starts the log's prefix of a packet that a Log rule has matched. The rest names the rule.
const LogRulePrefix = "log "

// logRule returns a Log rule. A packet leaves its chain at the first way to match, so it is logged only once.
func (t translator) logRule(check policy.Check, of policy.ID, s side) fragment {
	if s.trial {
		return fragment{} // The enforcing side has logged the packet.
	}
	// The kernel takes a prefix of 127 bytes.
	prefix := fmt.Sprintf("%.127s", fmt.Sprintf("%s%s rule %d of %s", LogRulePrefix, s.direction, check.Number, of))
	log := chainObject("log_"+hashed(prefix), "", []stmt.Clause{logging(prefix)}, nil)
	f := t.rules(check, s, stmt.Goto(log.name))
	if len(f.rules) == 0 {
		return fragment{}
	}
	f.id, f.uses = append(f.id, log.name...), append(f.uses, log)
	return jumpTo(f.chain("logged", ""))
}
