package nft

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

var table = &nftables.Table{Family: nftables.TableFamilyINet, Name: "cleat"}

type tableItem struct{ flags uint32 }

func (t tableItem) Label() model.Label {
	return model.Label{Key: "table " + Own.String(), Value: strconv.Itoa(int(t.flags))}
}

// chain is a chain with its rules, which are replaced together.
type chain struct {
	name  string
	hook  *hook
	rules []rule
	// script is nft's text for the rules, if they are a user's and only nft can parse them.
	script string
}

type hook struct {
	kind     nftables.ChainType
	number   nftables.ChainHook
	priority nftables.ChainPriority
	policy   nftables.ChainPolicy
}

// rule is recognised by its comment, which ends in a hash of its expressions.
type rule struct {
	comment     string
	expressions []expr.Any
}

func (c chain) Label() model.Label {
	var value strings.Builder
	if c.hook != nil {
		fmt.Fprint(&value, *c.hook)
	}
	for _, rule := range c.rules {
		value.WriteString("; " + rule.comment)
	}
	return model.Label{Key: "chain " + c.name, Value: value.String()}
}

func (c chain) library(in *nftables.Table) *nftables.Chain {
	out := &nftables.Chain{Table: in, Name: c.name}
	if h := c.hook; h != nil {
		out.Type, out.Hooknum, out.Priority, out.Policy = h.kind, &h.number, &h.priority, &h.policy
	}
	return out
}

// set is a set, or a map if data is given.
type set struct {
	name      string
	key       []nftables.SetDatatype
	data      nftables.SetDatatype
	intervals bool
}

func (s *set) Label() model.Label { return model.Label{Key: "set " + s.name} }

func (s *set) library(in *nftables.Table) *nftables.Set {
	out := &nftables.Set{Table: in, Name: s.name, IsMap: s.data.Name != "", DataType: s.data, Interval: s.intervals}
	if len(s.key) > 1 {
		out.KeyType = nftables.MustConcatSetType(s.key...)
	} else if len(s.key) == 1 {
		out.KeyType = s.key[0]
	}
	if out.KeyType == nftables.TypeIFName {
		out.KeyByteOrder = binaryutil.NativeEndian
	}
	return out
}

// element is a member of a set. Its comment is its owner's tag.
type element struct {
	set       *set
	key, data []byte
	// chain is where a verdict map sends the packet.
	chain string
	owner ledger.Tag
}

func (e element) Label() model.Label {
	value := e.chain
	if len(e.data) > 0 {
		value = format(e.data, e.set.data)
	}
	return model.Label{Key: "element " + e.set.name + " " + format(e.key, e.set.key...), Value: value, Owner: e.owner}
}

// Set implements model.Element.
func (e element) Set() string { return e.set.name }

func (e element) String() string {
	label := e.Label()
	return strings.TrimSuffix(label.Key+" : "+label.Value, " : ")
}

func newRule(purpose string, clauses ...stmt.Clause) rule {
	expressions := slices.Concat(clauses...)
	var encoded []byte
	for _, expression := range expressions {
		// An expression that cannot be encoded fails the write.
		data, _ := expr.Marshal(byte(table.Family), expression)
		encoded = append(encoded, data...)
	}
	return rule{purpose + " #" + model.Hash(string(encoded))[:6], expressions}
}

// format spells a key or a value as nft does.
func format(raw []byte, types ...nftables.SetDatatype) string {
	var fields []string
	for _, kind := range types {
		size := int(kind.Bytes)
		if size == 0 || len(raw) < size {
			break
		}
		switch field := raw[:size]; kind {
		case nftables.TypeInetProto:
			fields = append(fields, string(ledger.ProtocolOf(field[0])))
		case nftables.TypeInetService:
			fields = append(fields, strconv.Itoa(int(binary.BigEndian.Uint16(field))))
		case nftables.TypeIFName:
			fields = append(fields, strconv.Quote(kernel.Attributes(field).Text()))
		default:
			addr, _ := netip.AddrFromSlice(field)
			fields = append(fields, addr.String())
		}
		raw = raw[min(len(raw), (size+3)&^3):]
	}
	if len(raw) > 0 {
		fields = append(fields, fmt.Sprintf("%#x", raw))
	}
	return strings.Join(fields, " . ")
}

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
