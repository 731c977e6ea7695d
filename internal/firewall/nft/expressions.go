package nft

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
)

// clause is one match or statement. Each is built as nft itself would build it,
// so that nft can list the table, and load that listing again.
type clause = []expr.Any

func newRule(purpose string, clauses ...clause) rule {
	expressions := slices.Concat(clauses...)
	var encoded []byte
	for _, expression := range expressions {
		// An expression that cannot be encoded fails the write.
		data, _ := expr.Marshal(byte(table.Family), expression)
		encoded = append(encoded, data...)
	}
	return rule{purpose + " #" + model.Hash(string(encoded))[:6], expressions}
}

// field loads a value into a register.
type field struct {
	size uint32
	load func(register uint32) expr.Any
}

func meta(key expr.MetaKey, size uint32) field {
	return field{size, func(register uint32) expr.Any { return &expr.Meta{Key: key, Register: register} }}
}

func payload(base expr.PayloadBase, offset, size uint32) field {
	return field{size, func(register uint32) expr.Any {
		return &expr.Payload{Base: base, Offset: offset, Len: size, DestRegister: register}
	}}
}

var (
	protocol        = meta(expr.MetaKeyL4PROTO, 1)
	destinationPort = payload(expr.PayloadBaseTransportHeader, 2, 2)
	inputLink       = meta(expr.MetaKeyIIFNAME, unix.IFNAMSIZ)
	outputLink      = meta(expr.MetaKeyOIFNAME, unix.IFNAMSIZ)
	mark            = meta(expr.MetaKeyMARK, 4)
)

func source(family kernel.Family) field {
	return payload(expr.PayloadBaseNetworkHeader, kernel.Pick[uint32](family, 12, 8), kernel.Pick[uint32](family, 4, 16))
}

func destination(family kernel.Family) field {
	return payload(expr.PayloadBaseNetworkHeader, kernel.Pick[uint32](family, 16, 24), kernel.Pick[uint32](family, 4, 16))
}

func (f field) compare(op expr.CmpOp, value []byte) clause {
	return clause{f.load(1), &expr.Cmp{Op: op, Register: 1, Data: value}}
}

func (f field) masked(mask []byte, op expr.CmpOp, value []byte) clause {
	return clause{
		f.load(1),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: f.size, Mask: mask, Xor: make([]byte, f.size)},
		&expr.Cmp{Op: op, Register: 1, Data: value},
	}
}

func (f field) within(op expr.CmpOp, prefix netip.Prefix) clause {
	if prefix.IsSingleIP() {
		return f.compare(op, prefix.Addr().AsSlice())
	}
	return f.masked(net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()), op, prefix.Masked().Addr().AsSlice())
}

// loadKey loads fields side by side, from one of the four wide registers on.
func loadKey(register uint32, fields ...field) (loads clause) {
	word := unix.NFT_REG32_00 + 4*(register-1)
	for _, field := range fields {
		loads = append(loads, field.load(word))
		word += (field.size + 3) / 4
	}
	return loads
}

func memberOf(s *set, fields ...field) clause {
	return append(loadKey(1, fields...), &expr.Lookup{SourceRegister: 1, SetName: s.name})
}

// lookUp puts a map's value in a register. That of a verdict map takes effect.
func lookUp(s *set, into uint32, fields ...field) clause {
	from := max(into, 1)
	return append(loadKey(from, fields...), &expr.Lookup{SourceRegister: from, DestRegister: into, IsDestRegSet: true, SetName: s.name})
}

func isFamily(family kernel.Family) clause {
	return meta(expr.MetaKeyNFPROTO, 1).compare(expr.CmpOpEq, []byte{byte(family)})
}

func word(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

func linkName(name string) []byte {
	return append([]byte(name), make([]byte, max(0, unix.IFNAMSIZ-len(name)))...)
}

var (
	toHost = field{4, func(register uint32) expr.Any {
		return &expr.Fib{Register: register, FlagDADDR: true, ResultADDRTYPE: true}
	}}.compare(expr.CmpOpEq, word(unix.RTN_LOCAL))

	// 0x20 is IPS_DST_NAT.
	translated = field{4, func(register uint32) expr.Any {
		return &expr.Ct{Register: register, Key: expr.CtKeySTATUS}
	}}.masked(word(0x20), expr.CmpOpNeq, word(0))

	masquerade = clause{&expr.Masq{}}
	drop       = clause{&expr.Verdict{Kind: expr.VerdictDrop}}
	leave      = clause{&expr.Verdict{Kind: expr.VerdictReturn}}
)

func jump(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

func hasMark(bit int) clause { return mark.masked(word(1<<bit), expr.CmpOpNeq, word(0)) }

func setMark(bit int) clause {
	return clause{
		mark.load(1),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(^uint32(1 << bit)), Xor: word(1 << bit)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

// dnat takes the address from the first register and the port from the second.
func dnat(family kernel.Family) clause {
	return clause{&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1, RegProtoMin: 2, Specified: true}}
}
