package nft

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// packet has what rules look at, and what they have done to it and its connection.
type packet struct {
	protocol ledger.Protocol
	from     netip.Addr
	to       netip.AddrPort
	in, out  string
	// established packets pass no NAT chain.
	established, reply bool

	mark, connectionMark uint32
	labels               [16]byte
	translated           bool
	masqueraded, dropped bool
}

// evaluator runs rendered items on packets as the kernel would, with no kernel.
type evaluator struct {
	t      *testing.T
	chains map[string]chain
	sets   map[string]map[string]element
	// registers has the 32-bit ones side by side. Register 1 is the first 16 bytes.
	registers [64]byte
}

// newEvaluator fails the test if two items with one key differ, or an element lacks its set or chain.
func newEvaluator(t *testing.T, items []model.Item) *evaluator {
	t.Helper()
	e := &evaluator{t: t, chains: map[string]chain{}, sets: map[string]map[string]element{}}
	labels := map[string]model.Label{}
	for _, item := range items {
		label := item.Label()
		if other, seen := labels[label.Key]; seen && other != label {
			t.Fatalf("two items have one place: %v and %v", other, label)
		}
		labels[label.Key] = label
	}
	items = model.Unique(items)
	for _, c := range model.Only[chain](items) {
		e.chains[c.name] = c
	}
	for _, s := range model.Only[*set](items) {
		e.sets[s.name] = map[string]element{}
	}
	for _, one := range model.Only[element](items) {
		if _, found := e.chains[one.chain]; e.sets[one.set.name] == nil || one.chain != "" && !found {
			t.Fatalf("%s lacks its set or its chain", one)
		}
		e.sets[one.set.name][string(one.key)] = one
	}
	for _, r := range model.Only[portRange](items) {
		var shift *nftables.Set
		if ports := r.shiftedPorts(); len(ports) > 0 {
			shift, e.sets[r.comment] = &nftables.Set{Name: r.comment}, map[string]element{}
			for _, port := range ports {
				e.sets[r.comment][string(port.Key)] = element{data: port.Val}
			}
		}
		e.chains[rangesChain] = chain{name: rangesChain, rules: append(e.chains[rangesChain].rules, r.render(shift)...)}
	}
	return e
}

// pass takes a packet through hooks. At each, the first NAT chain to translate it wins.
func (e *evaluator) pass(p packet, hooks ...*nftables.ChainHook) packet {
	for _, number := range hooks {
		var hooked []chain
		for _, c := range e.chains {
			if c.hook != nil && c.hook.number == *number {
				hooked = append(hooked, c)
			}
		}
		slices.SortFunc(hooked, func(a, b chain) int {
			return cmp.Or(cmp.Compare(a.hook.priority, b.hook.priority), cmp.Compare(a.name, b.name))
		})
		before := p
		for _, c := range hooked {
			done := p.established || p.translated != before.translated || p.masqueraded
			if !p.dropped && (c.hook.kind != nftables.ChainTypeNAT || !done) {
				e.run(c.name, &p)
			}
		}
	}
	return p
}

// run reports whether the chain has decided the packet, and not returned.
func (e *evaluator) run(name string, p *packet) (decided bool) {
	c, found := e.chains[name]
	if !found {
		e.t.Fatalf("a rule leads to the missing chain %s", name)
	}
	for _, r := range c.rules {
		switch verdict := e.verdict(r, p); verdict.Kind {
		case expr.VerdictContinue:
		case expr.VerdictReturn:
			return false
		case expr.VerdictJump:
			if e.run(verdict.Chain, p) {
				return true
			}
		default:
			p.dropped = verdict.Kind == expr.VerdictDrop
			return true
		}
	}
	return false
}

func (e *evaluator) register(number uint32) []byte {
	if number >= unix.NFT_REG32_00 {
		return e.registers[4*(number-unix.NFT_REG32_00):]
	}
	return e.registers[16*(number-1):]
}

// store pads a value to whole registers with zeros.
func (e *evaluator) store(number uint32, value []byte) { copy(e.register(number), stmt.Concat(value)) }

func (e *evaluator) verdict(r rule, p *packet) expr.Verdict {
	next, accept := expr.Verdict{Kind: expr.VerdictContinue}, expr.Verdict{Kind: expr.VerdictAccept}
	for _, expression := range r.expressions {
		switch x := expression.(type) {
		case *expr.Cmp:
			if bytes.HasPrefix(e.register(x.Register), x.Data) != (x.Op == expr.CmpOpEq) {
				return next
			}
		case *expr.Range:
			if value := e.register(x.Register)[:len(x.FromData)]; bytes.Compare(value, x.FromData) < 0 || bytes.Compare(value, x.ToData) > 0 {
				return next
			}
		case *expr.Lookup:
			found, matches := e.lookUp(x)
			switch {
			case !matches:
				return next
			case found.chain != "":
				return expr.Verdict{Kind: expr.VerdictJump, Chain: found.chain}
			case x.IsDestRegSet:
				e.store(x.DestRegister, found.data)
			}
		case *expr.NAT:
			addr, _ := netip.AddrFromSlice(e.register(x.RegAddrMin)[:p.from.BitLen()/8])
			port := p.to.Port()
			if x.RegProtoMin != 0 {
				port = binary.BigEndian.Uint16(e.register(x.RegProtoMin))
			}
			p.to, p.translated = netip.AddrPortFrom(addr, port), true
			return accept
		case *expr.Masq:
			p.masqueraded = true
			return accept
		case *expr.Verdict:
			return *x
		default:
			e.move(x, p)
		}
	}
	return next
}

func (e *evaluator) lookUp(x *expr.Lookup) (_ element, matches bool) {
	if e.sets[x.SetName] == nil {
		e.t.Fatalf("a rule uses the missing set %s", x.SetName)
	}
	for key, found := range e.sets[x.SetName] {
		if bytes.HasPrefix(e.register(x.SourceRegister), []byte(key)) {
			return found, !x.Invert
		}
	}
	return element{}, x.Invert
}

func when(condition bool, value uint32) uint32 {
	if condition {
		return value
	}
	return 0
}

// move runs an expression that only moves data, into a register or out of one.
func (e *evaluator) move(expression expr.Any, p *packet) {
	family := kernel.FamilyOf(p.from)
	switch x := expression.(type) {
	case *expr.Immediate:
		e.store(x.Register, x.Data)
	case *expr.Bitwise:
		for i := range x.Len {
			e.register(x.DestRegister)[i] = e.register(x.SourceRegister)[i]&x.Mask[i] ^ x.Xor[i]
		}
	case *expr.Payload:
		header := slices.Concat(make([]byte, kernel.Pick(family, 12, 8)), p.from.AsSlice(), p.to.Addr().AsSlice())
		if x.Base == expr.PayloadBaseTransportHeader {
			header = slices.Concat(stmt.Port(40000), stmt.Port(p.to.Port()))
		}
		e.store(x.DestRegister, header[x.Offset:x.Offset+x.Len])
	case *expr.Fib:
		addr := map[bool]netip.Addr{true: p.from, false: p.to.Addr()}[x.FlagSADDR]
		e.store(x.Register, stmt.Word(cmp.Or(when(isLocal(addr), unix.RTN_LOCAL), unix.RTN_UNICAST)))
	case *expr.Meta:
		if x.SourceRegister {
			p.mark = binary.NativeEndian.Uint32(e.register(x.Register))
			return
		}
		e.store(x.Register, map[expr.MetaKey][]byte{
			expr.MetaKeyNFPROTO: {byte(family)}, expr.MetaKeyL4PROTO: {p.protocol.Number()}, expr.MetaKeyMARK: stmt.Word(p.mark),
			expr.MetaKeyIIFNAME: stmt.LinkName(p.in), expr.MetaKeyOIFNAME: stmt.LinkName(p.out),
		}[x.Key])
	case *expr.Ct:
		e.moveConntrack(x, p)
	default:
		panic(fmt.Sprintf("the evaluator does not know %T", x))
	}
}

func (e *evaluator) moveConntrack(x *expr.Ct, p *packet) {
	switch {
	case x.SourceRegister && x.Key == expr.CtKeyMARK:
		p.connectionMark = binary.NativeEndian.Uint32(e.register(x.Register))
	case x.SourceRegister:
		for i := range p.labels {
			p.labels[i] |= e.register(x.Register)[i]
		}
	default:
		e.store(x.Register, map[expr.CtKey][]byte{
			expr.CtKeyMARK: stmt.Word(p.connectionMark), expr.CtKeyLABELS: p.labels[:], expr.CtKeyDIRECTION: {byte(when(p.reply, 1))},
			expr.CtKeySTATUS: stmt.Word(when(p.translated, 0x20)),
			expr.CtKeySTATE:  stmt.Word(cmp.Or(when(p.established, expr.CtStateBitESTABLISHED), expr.CtStateBitNEW)),
		}[x.Key])
	}
}
