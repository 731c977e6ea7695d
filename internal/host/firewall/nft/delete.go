package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Delete removes rules from another program's table, then chains with whatever still jumps to them, and then sets, all at once.
//
// The kernel deletes a rule only by its handle, and a reload gives the same handles to other rules. So each is looked
// at again, and the transaction holds only for the generation that was looked at. The library cannot ask for that.
func (c *Conn) Delete(id TableID, rules []ForeignRule, chains []string, sets ...string) (err error) {
	if len(rules)+len(chains)+len(sets) == 0 {
		return nil
	}
	for range 100 {
		if err = c.tryDelete(id, rules, chains, sets); !errors.Is(err, unix.ERESTART) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("delete from nftables table %s: %w", id, err)
	}
	return nil
}

func (c *Conn) tryDelete(id TableID, rules []ForeignRule, chains, sets []string) error {
	generation, err := c.Generation()
	if err != nil {
		return err
	}
	if rules, err = c.stillThere(id, rules, chains); err != nil {
		return err
	}
	var requests []netlink.Message
	add := func(kind uint16, attributes ...netlink.Attribute) {
		request, encodeErr := message(unix.NFNL_SUBSYS_NFTABLES<<8|kind, id.Family, 0, attributes...)
		requests, err = append(requests, request), errors.Join(err, encodeErr)
	}
	inTable := named(unix.NFTA_RULE_TABLE, id.Name)
	for _, rule := range rules {
		handle := netlink.Attribute{Type: unix.NFTA_RULE_HANDLE, Data: binary.BigEndian.AppendUint64(nil, rule.Handle)}
		add(unix.NFT_MSG_DELRULE, inTable, named(unix.NFTA_RULE_CHAIN, rule.Chain), handle)
	}
	for _, name := range chains {
		add(unix.NFT_MSG_DELRULE, inTable, named(unix.NFTA_RULE_CHAIN, name))
	}
	for _, name := range chains {
		add(unix.NFT_MSG_DELCHAIN, named(unix.NFTA_CHAIN_TABLE, id.Name), named(unix.NFTA_CHAIN_NAME, name))
	}
	for _, name := range sets {
		add(unix.NFT_MSG_DELSET, named(unix.NFTA_SET_TABLE, id.Name), named(unix.NFTA_SET_NAME, name))
	}
	if err != nil || len(requests) == 0 {
		return err
	}
	return c.commitAt(generation, requests)
}

// stillThere returns those of the rules that are as they were read, and any that lead to the chains. It leaves out the chains' own.
func (c *Conn) stillThere(id TableID, rules []ForeignRule, chains []string) (all []ForeignRule, _ error) {
	given := map[ForeignRule]bool{}
	var search []string
	for _, rule := range rules {
		given[ForeignRule{Chain: rule.Chain, Comment: rule.Comment, Handle: rule.Handle, Verdict: rule.Verdict}] = true
		if !slices.Contains(search, rule.Chain) {
			search = append(search, rule.Chain)
		}
	}
	if len(chains) > 0 {
		search = []string{""} // A jump can be anywhere in the table.
	}
	for _, name := range search {
		filter := []netlink.Attribute{named(unix.NFTA_RULE_TABLE, id.Name)}
		if name != "" {
			filter = append(filter, named(unix.NFTA_RULE_CHAIN, name))
		}
		objects, err := c.ask(unix.NFT_MSG_GETRULE, netlink.Dump, id.Family, filter...)
		if err != nil {
			return nil, err
		}
		for _, found := range objects {
			rule := RuleIn(found.At(unix.NFTA_RULE_CHAIN).Text(), outline(found))
			if !slices.Contains(chains, rule.Chain) && (given[rule] || slices.Contains(chains, rule.Verdict)) {
				all = append(all, rule)
			}
		}
	}
	return all, nil
}

// commitAt sends a transaction that fails with ERESTART unless the ruleset is still of that generation.
func (c *Conn) commitAt(generation uint32, requests []netlink.Message) error {
	only := netlink.Attribute{Type: unix.NFNL_BATCH_GENID, Data: binary.BigEndian.AppendUint32(nil, generation)}
	begin, beginErr := message(unix.NFNL_MSG_BATCH_BEGIN, nftables.TableFamilyUnspecified, unix.NFNL_SUBSYS_NFTABLES, only)
	end, endErr := message(unix.NFNL_MSG_BATCH_END, nftables.TableFamilyUnspecified, unix.NFNL_SUBSYS_NFTABLES)
	err := errors.Join(beginErr, endErr, c.open())
	// Any failure is reported ahead of this answer.
	requests[len(requests)-1].Header.Flags |= netlink.Acknowledge
	if err == nil {
		_, err = c.socket.SendMessages(slices.Concat([]netlink.Message{begin}, requests, []netlink.Message{end}))
	}
	if err == nil {
		_, err = c.socket.Receive()
	}
	if err != nil {
		c.Close() // Unread answers would be mistaken for the answers to the next request.
	}
	return err
}
