package nft

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// header is a field of a packet that a model.Selector lists.
type header struct {
	kind field
	// family is zero for a field that both have.
	family kernel.Family
}

// headerOf recognises the expression that loads such a field. For any other, the kind is otherField.
func headerOf(name string, data kernel.Attributes) header {
	if key := data.At(unix.NFTA_META_KEY).Number(); name == "meta" && data.At(unix.NFTA_META_SREG) == nil {
		return map[uint32]header{unix.NFT_META_L4PROTO: {kind: protocol}, unix.NFT_META_NFPROTO: {kind: packetFamily}}[key]
	} else if name != "payload" {
		return header{}
	}
	base, offset := data.At(unix.NFTA_PAYLOAD_BASE).Number(), data.At(unix.NFTA_PAYLOAD_OFFSET).Number()
	switch length := data.At(unix.NFTA_PAYLOAD_LEN).Number(); {
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 0 && length == 2:
		return header{kind: sourcePort}
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 2 && length == 2:
		return header{kind: destinationPort}
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER && length == 1 && (offset == 9 || offset == 6):
		return header{protocol, map[uint32]kernel.Family{9: kernel.IPv4, 6: kernel.IPv6}[offset]}
	case offset == 12 || offset == 16:
		return header{addressField(data), kernel.IPv4}
	}
	return header{addressField(data), kernel.IPv6}
}

// span has the values from first to last, in network order. They are shorter than an address if only its start is compared.
type span struct{ first, last []byte }

// selectorOf reads a rule's addresses, protocols and ports, and leaves its other matches to scopeOf.
func (c *Conn) selectorOf(id TableID, rule object) (model.Selector, error) {
	selector := model.Selector{Scope: model.Scope{Wide: true}}
	var (
		others      []kernel.Attributes
		loaded      header
		mask, least []byte
	)
	for _, expression := range rule.At(unix.NFTA_RULE_EXPRESSIONS).All() {
		name, data := expression.At(unix.NFTA_EXPR_NAME).Text(), expression.At(unix.NFTA_EXPR_DATA)
		switch next := headerOf(name, data); {
		case loaded.kind != otherField && name == "bitwise":
			mask = data.At(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE)
		case loaded.kind != otherField && name == "cmp" && data.At(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_GTE:
			least = data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE) // nft spells a range as two comparisons.
		case loaded.kind != otherField:
			spans, negated, err := c.spansOf(id, name, data, mask, least)
			if len(spans) == 0 || !narrow(&selector, loaded, spans, negated) {
				return model.Selector{}, err
			}
			loaded = header{}
		case next.kind != otherField:
			loaded, mask, least = next, nil, nil
		case name == "match" && slices.Contains([]string{"tcp", "udp", "multiport"}, data.At(unix.NFTA_MATCH_NAME).Text()):
			if selector.Narrow(data.At(unix.NFTA_MATCH_NAME).Text(), data.At(unix.NFTA_MATCH_INFO)); !selector.Wide {
				return model.Selector{}, nil
			}
		default:
			others = append(others, expression)
		}
	}
	if loaded.kind != otherField {
		return model.Selector{}, nil
	}
	scope, err := c.scopeOf(id, others)
	selector.Scope = scope
	return selector, err
}

// spansOf returns the values that an expression compares a field with. There are none if it does something else.
func (c *Conn) spansOf(id TableID, name string, data kernel.Attributes, mask, least []byte) (_ []span, negated bool, _ error) {
	switch op := data.At(unix.NFTA_CMP_OP).Number(); {
	case name == "cmp" && (op == unix.NFT_CMP_EQ || op == unix.NFT_CMP_NEQ):
		first := data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)
		if _, bits := net.IPMask(mask).Size(); mask != nil && bits != 8*len(first) {
			return nil, false, nil
		}
		last := bytes.Clone(first)
		for i := range mask {
			last[i] |= ^mask[i]
		}
		return []span{{first, last}}, op == unix.NFT_CMP_NEQ, nil
	case mask != nil:
	case name == "cmp" && op == unix.NFT_CMP_LTE && least != nil:
		return []span{{least, data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)}}, false, nil
	case name == "range":
		first := data.At(unix.NFTA_RANGE_FROM_DATA, unix.NFTA_DATA_VALUE)
		last := data.At(unix.NFTA_RANGE_TO_DATA, unix.NFTA_DATA_VALUE)
		return []span{{first, last}}, data.At(unix.NFTA_RANGE_OP).Number() == unix.NFT_RANGE_NEQ, nil
	case name == "lookup" && data.At(unix.NFTA_LOOKUP_DREG) == nil:
		spans, err := c.spansIn(id, data.At(unix.NFTA_LOOKUP_SET).Text())
		return spans, data.At(unix.NFTA_LOOKUP_FLAGS).Number()&unix.NFT_LOOKUP_F_INV != 0, err
	}
	return nil, false, nil
}

// mostSpans bounds the rules that one set turns into. A larger set, such as a list of banned addresses, is left out.
const mostSpans = 256

// spansIn lists a set in order.
func (c *Conn) spansIn(id TableID, set string) (spans []span, _ error) {
	bounds, err := c.boundsOf(id, set)
	hasIntervals := slices.ContainsFunc(bounds, func(b bound) bool { return b.ends })
	for _, b := range bounds {
		switch {
		case len(b.key) == 0:
		case !hasIntervals:
			spans = append(spans, span{b.key, b.key})
		case !b.ends:
			spans = append(spans, span{b.key, bytes.Repeat([]byte{0xff}, len(b.key))})
		case len(spans) > 0:
			last := bytes.Clone(b.key)
			for i := len(last) - 1; i >= 0; i-- {
				if last[i]--; last[i] != 0xff {
					break
				}
			}
			spans[len(spans)-1].last = last
		}
	}
	if len(spans) > mostSpans {
		return nil, err
	}
	return spans, err
}

// narrow adds a field's values to a selector, and reports whether a selector can say that.
func narrow(s *model.Selector, loaded header, spans []span, negated bool) bool {
	s.Family = cmp.Or(loaded.family, s.Family)
	for _, one := range spans {
		switch kind := loaded.kind; {
		case kind == destination && negated:
			s.NotTo = append(s.NotTo, one.prefixes(loaded.family)...)
		case negated:
			return false
		case kind == destination:
			s.To = append(s.To, one.prefixes(loaded.family)...)
		case kind == sourceAddress:
			s.From = append(s.From, one.prefixes(loaded.family)...)
		case kind == sourcePort:
			return len(one.first) == 2 && len(one.last) == 2 && one.ports().HasEphemeral()
		case kind == destinationPort && len(one.first) == 2 && len(one.last) == 2:
			s.Ports = append(s.Ports, one.ports())
		case len(one.first) != 1 || !bytes.Equal(one.first, one.last):
			return false
		case kind == protocol:
			s.Protocols = append(s.Protocols, one.first[0])
		case len(spans) == 1:
			s.Family = kernel.Family(one.first[0])
		}
	}
	return true
}

func (s span) ports() model.PortRange {
	return model.PortRange{First: binary.BigEndian.Uint16(s.first), Last: binary.BigEndian.Uint16(s.last)}
}

func (s span) prefixes(family kernel.Family) []netip.Prefix {
	size := family.Any().BitLen() / 8
	first, last := make([]byte, size), bytes.Repeat([]byte{0xff}, size)
	copy(first, s.first)
	copy(last, s.last)
	from, _ := netip.AddrFromSlice(first)
	to, _ := netip.AddrFromSlice(last)
	return kernel.Between(from, to)
}
