package nft

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ForeignRule is another program's rule, with the plain facts of its matches.
// A field is zero where the rule does not say.
type ForeignRule struct {
	Chain, Comment string
	Handle         uint64
	// Verdict is as in model.Rule.
	Verdict string

	InputLink           string
	Source, Destination netip.Addr
	Protocol            ledger.Protocol
	Port                uint16
	// To is where the rule translates a destination to.
	To netip.AddrPort
}

// RuleIn returns as much of a rule as Delete needs.
func RuleIn(chain string, rule model.Rule) ForeignRule {
	return ForeignRule{Chain: chain, Comment: rule.Comment, Handle: rule.Handle, Verdict: rule.Verdict}
}

// Rules lists another program's table.
func (c *Conn) Rules(id TableID) (rules []ForeignRule, err error) {
	objects, err := c.ask(unix.NFT_MSG_GETRULE, netlink.Dump, id.Family, named(unix.NFTA_RULE_TABLE, id.Name))
	for _, found := range objects {
		rule := RuleIn(found.At(unix.NFTA_RULE_CHAIN).Text(), outline(found))
		rule.readFacts(found.At(unix.NFTA_RULE_EXPRESSIONS))
		rules = append(rules, rule)
	}
	return rules, err
}

// readFacts notes each value that is compared, for equality, right after its load.
func (r *ForeignRule) readFacts(expressions kernel.Attributes) {
	var compare func(value kernel.Attributes)
	for _, expression := range expressions.All() {
		data, previous := expression.At(unix.NFTA_EXPR_DATA), compare
		compare = nil
		switch expression.At(unix.NFTA_EXPR_NAME).Text() {
		case "meta":
			compare = r.metaFact(data.At(unix.NFTA_META_KEY).Number())
		case "payload":
			compare = r.payloadFact(data.At(unix.NFTA_PAYLOAD_BASE).Number(), data.At(unix.NFTA_PAYLOAD_OFFSET).Number())
		case "cmp":
			if value := data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE); previous != nil &&
				len(value) > 0 && data.At(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_EQ {
				previous(value)
			}
		case "immediate":
			value := data.At(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE)
			if addr, ok := netip.AddrFromSlice(value); ok {
				r.To = netip.AddrPortFrom(addr, r.To.Port())
			} else if len(value) == 2 {
				r.To = netip.AddrPortFrom(r.To.Addr(), binary.BigEndian.Uint16(value))
			}
		}
	}
}

func (r *ForeignRule) metaFact(key uint32) func(kernel.Attributes) {
	return func(value kernel.Attributes) {
		switch key {
		case unix.NFT_META_L4PROTO:
			r.Protocol = ledger.ProtocolOf(value[0])
		case unix.NFT_META_IIFNAME:
			r.InputLink = value.Text()
		}
	}
}

func (r *ForeignRule) payloadFact(base, offset uint32) func(kernel.Attributes) {
	return func(value kernel.Attributes) {
		addr, isAddr := netip.AddrFromSlice(value)
		switch {
		case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 2 && len(value) == 2:
			r.Port = binary.BigEndian.Uint16(value)
		case base != unix.NFT_PAYLOAD_NETWORK_HEADER || !isAddr:
		case offset == 12, offset == 8:
			r.Source = addr
		case offset == 16, offset == 24:
			r.Destination = addr
		}
	}
}

// DeleteTable removes another program's table.
func (c *Conn) DeleteTable(id TableID) error {
	err := c.Commit(func(batch *nftables.Conn) error {
		batch.DelTable(id.library())
		return nil
	})
	if err != nil {
		return fmt.Errorf("delete nftables table %s: %w", id, err)
	}
	return nil
}
