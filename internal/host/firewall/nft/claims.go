package nft

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Claims implements model.Claimer.
func (e element) Claims() []ledger.Claim {
	for _, family := range kernel.Families {
		switch sets := setsOf[family]; e.set {
		case sets.masquerade:
			return []ledger.Claim{ledger.Masqueraded.Claim(kernel.Addr(e.key))}
		case forwarded[family]:
			return []ledger.Claim{ledger.Forwarded.Claim(kernel.Addr(e.key))}
		case sets.wildcard.address, sets.bound.address:
			// The key ends in the protocol and the port, with four bytes for each.
			cut := len(e.key) - 8
			port := binary.BigEndian.Uint16(e.key[cut+4:])
			span := ledger.Span{Protocol: ledger.ProtocolOf(e.key[cut]), HostIP: family.Any(), First: port, Last: port}
			if cut > 0 {
				span.HostIP = kernel.Addr(e.key[:cut])
			}
			return []ledger.Claim{span.Claim(), ledger.Published.Claim(kernel.Addr(e.data))}
		}
	}
	return nil
}

// Claims implements model.Claimer. It reads the mapping in the comment.
func (r portRange) Claims() []ledger.Claim {
	_, text, _ := strings.Cut(r.comment, " ")
	text, _, _ = strings.Cut(text, " ")
	text, protocol, _ := strings.Cut(text, "/")
	cut := max(strings.LastIndexByte(text, ':'), 0)
	host, err := netip.ParseAddr(strings.Trim(text[:cut], "[]"))
	first, last, ok := ledger.ParsePorts(strings.TrimPrefix(text[cut:], ":"))
	if err != nil || !ok || ledger.Protocol(protocol).Number() == 0 {
		return nil
	}
	return []ledger.Claim{ledger.Span{Protocol: ledger.Protocol(protocol), HostIP: host, First: first, Last: last}.Claim()}
}
