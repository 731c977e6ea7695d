// Package stmt builds the matches and statements of nftables rules.
package stmt

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Clause is one match or statement. Each is built as nft itself would build it,
// so that nft can list the table, and load that listing again.
type Clause = []expr.Any

// Field loads a value into a register.
type Field struct {
	size uint32
	load func(register uint32) expr.Any
}

// Meta is a fact about a packet.
func Meta(key expr.MetaKey, size uint32) Field {
	return Field{size, func(register uint32) expr.Any { return &expr.Meta{Key: key, Register: register} }}
}

func conntrack(key expr.CtKey, size uint32) Field {
	return Field{size, func(register uint32) expr.Any { return &expr.Ct{Key: key, Register: register} }}
}

// Payload is a part of a header.
func Payload(base expr.PayloadBase, offset, size uint32) Field {
	return Field{size, func(register uint32) expr.Any {
		return &expr.Payload{Base: base, Offset: offset, Len: size, DestRegister: register}
	}}
}

// The fields that are the same in both families.
var (
	Protocol        = Meta(expr.MetaKeyL4PROTO, 1)
	DestinationPort = Payload(expr.PayloadBaseTransportHeader, 2, 2)
	InputLink       = Meta(expr.MetaKeyIIFNAME, unix.IFNAMSIZ)
	OutputLink      = Meta(expr.MetaKeyOIFNAME, unix.IFNAMSIZ)
	Mark            = Meta(expr.MetaKeyMARK, 4)
	ConnectionMark  = conntrack(expr.CtKeyMARK, 4)
)

// Source is the address that a packet comes from.
func Source(family kernel.Family) Field {
	return Payload(expr.PayloadBaseNetworkHeader, kernel.Pick[uint32](family, 12, 8), kernel.Pick[uint32](family, 4, 16))
}

// Destination is the address that a packet goes to.
func Destination(family kernel.Family) Field {
	return Payload(expr.PayloadBaseNetworkHeader, kernel.Pick[uint32](family, 16, 24), kernel.Pick[uint32](family, 4, 16))
}

// Compare matches by the whole value.
func (f Field) Compare(op expr.CmpOp, value []byte) Clause {
	return Clause{f.load(1), &expr.Cmp{Op: op, Register: 1, Data: value}}
}

// Equals matches one value.
func (f Field) Equals(value []byte) Clause { return f.Compare(expr.CmpOpEq, value) }

// Is matches a mark whose bits under the mask are value.
func (f Field) Is(value, mask uint32) Clause { return f.Masked(Word(mask), expr.CmpOpEq, Word(value)) }

// Masked matches by some of its bits.
func (f Field) Masked(mask []byte, op expr.CmpOp, value []byte) Clause {
	return Clause{
		f.load(1),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: f.size, Mask: mask, Xor: make([]byte, f.size)},
		&expr.Cmp{Op: op, Register: 1, Data: value},
	}
}

// Within matches an address by a prefix.
func (f Field) Within(op expr.CmpOp, prefix netip.Prefix) Clause {
	if prefix.IsSingleIP() {
		return f.Compare(op, prefix.Addr().AsSlice())
	}
	return f.Masked(net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()), op, prefix.Masked().Addr().AsSlice())
}

// loadKey loads fields side by side, from one of the four wide registers on.
func loadKey(register uint32, fields ...Field) (loads Clause) {
	slot := unix.NFT_REG32_00 + 4*(register-1)
	for _, one := range fields {
		loads = append(loads, one.load(slot))
		slot += (one.size + 3) / 4
	}
	return loads
}

// MemberOf matches fields that are in a set.
func MemberOf(set string, fields ...Field) Clause {
	return append(loadKey(1, fields...), &expr.Lookup{SourceRegister: 1, SetName: set})
}

// LookUp puts a map's value in a register. That of a verdict map takes effect.
func LookUp(set string, into uint32, fields ...Field) Clause {
	from := max(into, 1)
	return append(loadKey(from, fields...), &expr.Lookup{SourceRegister: from, DestRegister: into, IsDestRegSet: true, SetName: set})
}

// IsFamily matches the packets of one family, in a table of both.
func IsFamily(family kernel.Family) Clause {
	return Meta(expr.MetaKeyNFPROTO, 1).Compare(expr.CmpOpEq, []byte{byte(family)})
}

// Word encodes a number as a register holds it.
func Word(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

// LinkName pads a name as the kernel does.
func LinkName(name string) []byte {
	return append([]byte(name), make([]byte, max(0, unix.IFNAMSIZ-len(name)))...)
}

// The clauses that take no argument.
var (
	ToHost = Field{4, func(register uint32) expr.Any {
		return &expr.Fib{Register: register, FlagDADDR: true, ResultADDRTYPE: true}
	}}.Compare(expr.CmpOpEq, Word(unix.RTN_LOCAL))

	// 0x20 is IPS_DST_NAT.
	Translated = conntrack(expr.CtKeySTATUS, 4).Masked(Word(0x20), expr.CmpOpNeq, Word(0))

	IsOriginal = conntrack(expr.CtKeyDIRECTION, 1).Equals([]byte{0})
	IsReply    = conntrack(expr.CtKeyDIRECTION, 1).Equals([]byte{1})

	Masquerade = Clause{&expr.Masq{}}
	Drop       = Clause{&expr.Verdict{Kind: expr.VerdictDrop}}
	Accept     = Clause{&expr.Verdict{Kind: expr.VerdictAccept}}
	Leave      = Clause{&expr.Verdict{Kind: expr.VerdictReturn}}
)

// Jump runs a chain, and comes back.
func Jump(chain string) Clause { return Clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

// HasMark matches a bit of the packet mark.
func HasMark(bit int) Clause { return Mark.Masked(Word(1<<bit), expr.CmpOpNeq, Word(0)) }

// SetMark sets one.
func SetMark(bit int) Clause { return SetMarkBits(1<<bit, 1<<bit) }

// SetMarkBits gives the bits under a mask a value.
func SetMarkBits(value, mask uint32) Clause {
	return Clause{
		Mark.load(1),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: Word(^mask), Xor: Word(value)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

// MarkConnection sets the whole of the connection's mark.
func MarkConnection(value uint32) Clause {
	return Clause{&expr.Immediate{Register: 1, Data: Word(value)}, &expr.Ct{Key: expr.CtKeyMARK, SourceRegister: true, Register: 1}}
}

// DNAT takes the address from the first register and the port from the second.
func DNAT(family kernel.Family) Clause {
	return Clause{&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1, RegProtoMin: 2, Specified: true}}
}

// SNAT gives a connection a source address, and keeps its port where it can.
func SNAT(addr netip.Addr) Clause {
	return Clause{&expr.Immediate{Register: 1, Data: addr.AsSlice()},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(kernel.FamilyOf(addr)), RegAddrMin: 1}}
}

// Between matches a value from first to last.
func (f Field) Between(first, last []byte) Clause {
	if slices.Equal(first, last) {
		return f.Compare(expr.CmpOpEq, first)
	}
	return Clause{f.load(1), &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: first, ToData: last}}
}

// NotMemberOf matches fields that are not in a set.
func NotMemberOf(set string, fields ...Field) Clause {
	return append(loadKey(1, fields...), &expr.Lookup{SourceRegister: 1, SetName: set, Invert: true})
}

// Failures returns a clause for each way to fail a clause of matches: the tests before one hold, and that one does not.
// Comparisons must be for equality or inequality.
func Failures(clause Clause) (all []Clause) {
	opposite := map[expr.CmpOp]expr.CmpOp{expr.CmpOpEq: expr.CmpOpNeq, expr.CmpOpNeq: expr.CmpOpEq}
	for i, one := range clause {
		switch test := one.(type) {
		case *expr.Cmp:
			one = &expr.Cmp{Op: opposite[test.Op], Register: test.Register, Data: test.Data}
		case *expr.Range:
			one = &expr.Range{Op: opposite[test.Op], Register: test.Register, FromData: test.FromData, ToData: test.ToData}
		case *expr.Lookup:
			one = &expr.Lookup{SourceRegister: test.SourceRegister, SetName: test.SetName, Invert: !test.Invert}
		default:
			continue
		}
		all = append(all, append(slices.Clone(clause[:i]), one))
	}
	return all
}

// Goto runs a chain in place of the rest of this one.
func Goto(chain string) Clause { return Clause{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

// InState matches any of the connection's states that are given as bits.
func InState(states uint32) Clause {
	return conntrack(expr.CtKeySTATE, 4).Masked(Word(states), expr.CmpOpNeq, Word(0))
}

// IsProtocol matches a transport protocol.
func IsProtocol(number uint8) Clause { return Protocol.Compare(expr.CmpOpEq, []byte{number}) }

// Port encodes one as a packet has it.
func Port(number uint16) []byte { return binary.BigEndian.AppendUint16(nil, number) }

// Concat joins the fields of a key, each padded to the size of a register.
func Concat(fields ...[]byte) (key []byte) {
	for _, one := range fields {
		key = append(append(key, one...), make([]byte, -len(one)&3)...)
	}
	return key
}

// LeavesBy matches the outgoing link by its name, or by the start of it if that ends in *.
func LeavesBy(name string) Clause {
	if start, wild := strings.CutSuffix(name, "*"); wild {
		return OutputLink.Compare(expr.CmpOpEq, []byte(start))
	}
	return OutputLink.Compare(expr.CmpOpEq, LinkName(name))
}

// labelBits encodes one of the 128 conntrack labels.
func labelBits(label int) []byte {
	bits := make([]byte, 16)
	binary.NativeEndian.PutUint64(bits[label/64*8:], 1<<(label%64))
	return bits
}

// HasLabel matches the connections that have a conntrack label.
func HasLabel(label int) Clause {
	return conntrack(expr.CtKeyLABELS, 16).Masked(labelBits(label), expr.CmpOpNeq, make([]byte, 16))
}

// SetLabel adds one to the connection's labels.
func SetLabel(label int) Clause {
	return Clause{&expr.Immediate{Register: 1, Data: labelBits(label)},
		&expr.Ct{Key: expr.CtKeyLABELS, SourceRegister: true, Register: 1}}
}

var (
	// SourcePort is the same in TCP, UDP and SCTP.
	SourcePort = Payload(expr.PayloadBaseTransportHeader, 0, 2)
	// FromHost matches a packet whose source is an address of the host's.
	FromHost = sourceType.Compare(expr.CmpOpEq, Word(unix.RTN_LOCAL))
	// NotFromHost matches any other packet.
	NotFromHost = sourceType.Compare(expr.CmpOpNeq, Word(unix.RTN_LOCAL))

	sourceType = Field{4, func(register uint32) expr.Any {
		return &expr.Fib{Register: register, FlagSADDR: true, ResultADDRTYPE: true}
	}}
)

// Refresh starts the timeout of a set's element again.
func Refresh(set string, fields ...Field) Clause {
	return append(loadKey(1, fields...), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE})
}

// Remove deletes a set's element, if it is there. It needs Linux 5.4.
func Remove(set string, fields ...Field) Clause {
	const operation = 2 // NFT_DYNSET_OP_DELETE
	return append(loadKey(1, fields...), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: operation})
}
