// Package nft keeps Cleat's own nftables table, over netlink. Its chains are
// shared; an attachment is only elements of maps, and rules for its port ranges.
package nft

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Table is the model.Backend of the nft driver.
type Table struct {
	ownObjects
	// Uplinks are those that the host routes by source.
	Uplinks []model.Uplink
	// MarksFor are the iptables drivers whose packets get their uplink's mark here too.
	MarksFor []ledger.Driver
	// CanLabel reports whether the kernel has conntrack labels. It is asked only if there are Uplinks.
	CanLabel func() bool
	// KillSwitches are those that Cleat copies.
	KillSwitches kernel.PerFamily[model.KillSwitch]
	rendered     map[string][]model.Item
}

// NewTable returns the back end for Cleat's own table.
func NewTable(conn *Conn) *Table { return &Table{ownObjects: ownObjects{conn, Own}} }

// Read implements model.Backend.
func (t *Table) Read() ([]model.Item, error) { return t.read(t.layout()) }

// Write implements model.Backend. Packets see all of the change or none.
func (t *Table) Write(change model.Change) error {
	for _, added := range model.Only[chain](change.Add) {
		if added.script != "" {
			if err := load(added); err != nil {
				return err
			}
		}
	}
	handles, err := t.handlesOf(model.Only[portRange](change.Remove))
	if err != nil {
		return err
	}
	err = t.conn.Commit(func(batch *nftables.Conn) error {
		if len(model.Only[tableItem](change.Remove)) > len(model.Only[tableItem](change.Add)) {
			batch.DelTable(table)
			return nil
		}
		return errors.Join(queueRangeRemovals(batch, handles), queueRemovals(batch, table, change),
			queueAdditions(batch, table, change.Add), queueRanges(batch, model.Only[portRange](change.Add)))
	})
	if err != nil {
		return fmt.Errorf("write nftables table %s: %w", Own, err)
	}
	return nil
}

func queueRemovals(batch *nftables.Conn, from *nftables.Table, change model.Change) error {
	err := inMessages(change.Remove, func(s *set, elements []element) error {
		keys := make([]nftables.SetElement, len(elements))
		for i, e := range elements {
			keys[i].Key = e.key
		}
		return batch.SetDeleteElements(s.library(from), keys)
	})
	successors := map[string]chain{}
	for _, added := range model.Only[chain](change.Add) {
		successors[added.name] = added
	}
	old := slices.DeleteFunc(model.Only[chain](change.Remove), func(c chain) bool { return successors[c.name].script != "" })
	for _, c := range old {
		batch.FlushChain(c.library(from))
	}
	for _, c := range old {
		// A chain that stays may be jumped to, and a hook cannot be changed.
		if _, stays := successors[c.name]; !stays || c.hook != nil {
			batch.DelChain(chain{name: c.name}.library(from))
		}
	}
	for _, s := range model.Only[*set](change.Remove) {
		batch.DelSet(s.library(from))
	}
	return err
}

func queueAdditions(batch *nftables.Conn, into *nftables.Table, items []model.Item) error {
	if len(model.Only[tableItem](items)) > 0 {
		batch.AddTable(into)
	}
	for _, s := range model.Only[*set](items) {
		if err := batch.AddSet(s.library(into), nil); err != nil {
			return err
		}
	}
	for _, n := range model.Only[networkSet](items) {
		if err := errors.Join(batch.AddSet(n.library(into), nil), n.queue(into, batch.SetAddElements, n.intervals())); err != nil {
			return err
		}
	}
	chains := slices.DeleteFunc(model.Only[chain](items), func(c chain) bool { return c.script != "" })
	for _, c := range chains {
		batch.AddChain(c.library(into))
	}
	for _, c := range chains {
		for _, r := range c.rules {
			r.queue(batch, into, c)
		}
	}
	return inMessages(items, func(s *set, elements []element) error {
		added := make([]nftables.SetElement, len(elements))
		for i, e := range elements {
			added[i] = nftables.SetElement{Key: e.key, Val: e.data, Comment: string(e.owner)}
			if e.chain != "" {
				added[i].VerdictData = &expr.Verdict{Kind: expr.VerdictJump, Chain: e.chain}
			}
		}
		return batch.SetAddElements(s.library(into), added)
	})
}

func (r rule) queue(batch *nftables.Conn, into *nftables.Table, c chain) {
	batch.AddRule(r.library(into, c))
}

func (r rule) library(in *nftables.Table, c chain) *nftables.Rule {
	comment := userdata.AppendString(nil, userdata.TypeComment, r.comment)
	return &nftables.Rule{Table: in, Chain: c.library(in), Exprs: r.expressions, UserData: comment}
}

// The library silently drops elements that overflow the 64 KB of an attribute.
const elementsPerMessage = 200

// inMessages groups elements by set, few enough at a time for one message.
func inMessages(items []model.Item, queue func(*set, []element) error) error {
	bySet := map[*set][]element{}
	for _, e := range model.Only[element](items) {
		bySet[e.set] = append(bySet[e.set], e)
	}
	for s, elements := range bySet {
		for some := range slices.Chunk(elements, elementsPerMessage) {
			if err := queue(s, some); err != nil {
				return err
			}
		}
	}
	return nil
}

// load has nft parse a chain of user's conditions. Nothing jumps to it yet.
func load(c chain) error {
	path, found := program.Find("nft", program.SystemDirs()...)
	if !found {
		return cni.InvalidConfig.Errorf("conditions in nft's syntax need the nft program; install nftables")
	}
	script := fmt.Sprintf("add table %[1]s\nadd chain %[1]s %[2]s\nflush chain %[1]s %[2]s\ntable %[1]s {\nchain %[2]s {\n%[3]s\n}\n}\n",
		Own, c.name, c.script)
	if _, err := (program.Command{Path: path, Args: []string{"-f", "/dev/stdin"},
		Stdin: []byte(script), Timeout: time.Minute}).Run(); err != nil {
		return cni.InvalidConfig.Errorf("conditionsV4 or conditionsV6: %w", err)
	}
	return nil
}

// Probe reports what keeps the kernel from running this driver, if anything. It
// makes the driver's chains in a scratch table that the same transaction deletes.
func (c *Conn) Probe() error {
	const needs = "the nft driver needs NAT in the inet family (Linux 5.2; modules nf_tables, nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_fib_inet)"
	if kernel.InetNAT.Disabled() {
		return errors.New(needs + ", which CLEAT_WITHOUT withholds")
	} else if c.Absent() {
		return errors.New(needs + ", and the kernel has no nf_tables")
	}
	sample := policy{family: kernel.IPv4, snat: ledger.SNATAll}
	if err := c.try(slices.Concat(portHooks(), sample.items())); err != nil {
		return fmt.Errorf("%s: %w", needs, err)
	}
	return nil
}

func (c *Conn) try(items []model.Item) error {
	scratch := &nftables.Table{Family: table.Family, Name: "cleat_probe"}
	return c.Commit(func(batch *nftables.Conn) error {
		defer batch.DelTable(scratch)
		return queueAdditions(batch, scratch, append([]model.Item{tableItem{}}, items...))
	})
}
