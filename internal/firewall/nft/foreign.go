package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ForeignRule is another program's rule, with the plain facts of its matches.
// A field is zero where the rule does not say.
type ForeignRule struct {
	Chain, Comment string
	Handle         uint64

	InputLink           string
	Source, Destination netip.Addr
	Protocol            ledger.Protocol
	Port                uint16
	// To is where the rule translates a destination to.
	To netip.AddrPort
}

// Rules lists another program's table.
func (c *Conn) Rules(id TableID) (rules []ForeignRule, err error) {
	objects, err := c.ask(unix.NFT_MSG_GETRULE, netlink.Dump, id.Family, named(unix.NFTA_RULE_TABLE, id.Name))
	for _, found := range objects {
		rule := ForeignRule{Chain: found.At(unix.NFTA_RULE_CHAIN).Text(), Comment: commentIn(found.At(unix.NFTA_RULE_USERDATA))}
		if handle := found.At(unix.NFTA_RULE_HANDLE); len(handle) == 8 {
			rule.Handle = binary.BigEndian.Uint64(handle)
			rule.readFacts(found.At(unix.NFTA_RULE_EXPRESSIONS))
			rules = append(rules, rule)
		}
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
			if value := data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE); previous != nil && len(value) > 0 && data.At(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_EQ {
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

// Delete removes rules from another program's table, and then chains with whatever still jumps to them, all at once.
func (c *Conn) Delete(id TableID, rules []ForeignRule, chains []string) error {
	rules, err := c.withJumps(id, rules, chains)
	if err != nil {
		return err
	}
	err = c.Commit(func(batch *nftables.Conn) error {
		err := queueDeletions(batch, id, rules)
		for _, name := range chains {
			batch.FlushChain(&nftables.Chain{Table: id.library(), Name: name})
		}
		for _, name := range chains {
			batch.DelChain(&nftables.Chain{Table: id.library(), Name: name})
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("delete from nftables table %s: %w", id, err)
	}
	return nil
}

// withJumps returns the rules to delete before some chains can be: those given and those that lead there, from any other chain.
func (c *Conn) withJumps(id TableID, rules []ForeignRule, chains []string) ([]ForeignRule, error) {
	if len(chains) == 0 {
		return rules, nil
	}
	given := map[uint64]bool{}
	for _, rule := range rules {
		given[rule.Handle] = true
	}
	objects, err := c.ask(unix.NFT_MSG_GETRULE, netlink.Dump, id.Family, named(unix.NFTA_RULE_TABLE, id.Name))
	var all []ForeignRule
	for _, found := range objects {
		in, rule := found.At(unix.NFTA_RULE_CHAIN).Text(), outline(found)
		if !slices.Contains(chains, in) && (given[rule.Handle] || slices.Contains(chains, rule.Verdict)) {
			all = append(all, ForeignRule{Chain: in, Handle: rule.Handle})
		}
	}
	return all, err
}

func queueDeletions(batch *nftables.Conn, id TableID, rules []ForeignRule) (err error) {
	for _, rule := range rules {
		err = errors.Join(err, batch.DelRule(&nftables.Rule{Table: id.library(), Chain: &nftables.Chain{Name: rule.Chain}, Handle: rule.Handle}))
	}
	return err
}
