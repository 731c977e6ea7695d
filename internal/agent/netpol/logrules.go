package netpol

import (
	"log/slog"
	"strings"

	"golang.org/x/time/rate"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// newLogLimit returns the limit for all Log rules together. The kernel has one for each, but tenants can write many.
func newLogLimit() *rate.Limiter { return rate.NewLimiter(5*nft.LogsPerSecond, 25*nft.LogsPerSecond) }

// recordLogged writes a line for a packet if it is one that a Log rule has matched, and reports whether it is.
func (e *enforcer) recordLogged(packet enforce.DeniedPacket) bool {
	rule, logged := strings.CutPrefix(packet.Reason, nft.LogRulePrefix)
	if !logged || !e.logLimit.Allow() {
		return logged
	}
	e.mu.Lock()
	from, to := e.cluster.End(packet.From.Address), e.cluster.End(packet.To.Address)
	e.mu.Unlock()
	details := []any{"rule", rule, "from", from.String(), "to", to.String(), "protocol", packet.Protocol}
	if packet.Protocol == "icmp" {
		details = append(details, "type", packet.ICMPType, "code", packet.ICMPCode)
	} else if packet.Port != 0 {
		details = append(details, "port", packet.Port, "sourcePort", packet.SourcePort)
	}
	slog.Info("a Log rule has matched", details...)
	return true
}
