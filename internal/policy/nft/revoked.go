package nft

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Revoked is a UDP or SCTP flow that was cut. Conntrack would take its server's next packet for the start of a flow in the
// opposite direction, which may be allowed. The client's packets would then pass as replies.
type Revoked struct {
	Protocol       ledger.Protocol
	Client, Server netip.AddrPort
}

// revokedFor is how long its server must be silent for it to end. It is longer than conntrack keeps an idle flow.
const revokedFor = 5 * time.Minute

// RevokedSet returns the set that keeps such flows' servers from their clients.
func RevokedSet(family kernel.Family) ruleset.Name {
	return named("revoked" + digit(family))
}

// Flow returns the flow in the form that policies are checked against.
func (r Revoked) Flow() agentapi.Flow {
	return agentapi.Flow{From: agentapi.End{Address: r.Client.Addr()},
		To: agentapi.End{Address: r.Server.Addr()}, Protocol: r.Protocol, Port: r.Server.Port(), SourcePort: r.Client.Port()}
}

// Element returns the flow as an element of RevokedSet.
func (r Revoked) Element() ruleset.Element {
	return ruleset.Element{Set: RevokedSet(kernel.FamilyOf(r.Client.Addr())),
		Key: ruleset.Key(stmt.Concat([]byte{r.Protocol.Number()},
			r.Server.Addr().AsSlice(), stmt.Port(r.Server.Port()), r.Client.Addr().AsSlice(), stmt.Port(r.Client.Port())))}
}

// RevokedOf reads an element's key back. Each of its fields takes a multiple of four bytes.
func RevokedOf(key ruleset.Key) Revoked {
	ends := []byte(key[4:])
	end := func(raw []byte) netip.AddrPort {
		return netip.AddrPortFrom(kernel.Addr(raw[:len(raw)-4]), binary.BigEndian.Uint16(raw[len(raw)-4:]))
	}
	return Revoked{Protocol: ledger.ProtocolOf(key[0]), Server: end(ends[:len(ends)/2]), Client: end(ends[len(ends)/2:])}
}

// revoked returns the rules that drop those servers' packets, for as long as they keep coming.
func (f *fixedRules) revoked() (rules []stmt.Clause) {
	if !f.Cuts() {
		return nil
	}
	for _, family := range f.Families {
		name, address, port := RevokedSet(family), addressType(family).Name, nftables.TypeInetService.Name
		f.sets = append(f.sets,
			ruleset.Set{Name: name, Key: []string{nftables.TypeInetProto.Name, address, port, address, port}, Timeout: revokedFor})
		key := []stmt.Field{stmt.Protocol, stmt.Source(family), stmt.SourcePort, stmt.Destination(family), stmt.DestinationPort}
		rules = append(rules,
			rule(stmt.IsFamily(family), stmt.MemberOf(name.Text, key...), stmt.Refresh(name.Text, key...), stmt.Drop))
	}
	return rules
}
