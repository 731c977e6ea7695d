package ruleset

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Tables writes NetworkPolicy's tables. Only Handle may be called concurrently.
type Tables struct {
	conn nft.Conn
	// journal has no path until Save, and journalErr is why it is incomplete.
	journal    journal
	journalErr error
	// generation is the nftables generation after the last write.
	generation uint32
	port       atomic.Uint32
	// tampered says that another program has changed the tables, and unsure that events were lost.
	tampered, unsure atomic.Bool
}

// Close leaves the tables in force.
func (t *Tables) Close() { t.conn.Close() }

func idOf(bridge bool) nft.TableID {
	if bridge {
		return nft.BridgePolicy
	}
	return nft.Policy
}

func tableOf(bridge bool) *nftables.Table {
	return &nftables.Table{Family: idOf(bridge).Family, Name: idOf(bridge).Name}
}

// CanFilterBridges reports whether the kernel supports bridge tables. It tries one, in a transaction that leaves nothing
// behind.
func (t *Tables) CanFilterBridges() bool {
	return t.try(nftables.TableFamilyBridge, func(*nftables.Conn, *nftables.Chain) error { return nil })
}

// Accepts reports in the same way whether the kernel takes a rule, which may use a set.
func (t *Tables) Accepts(set Set, rule stmt.Clause) bool {
	return t.try(nftables.TableFamilyINet, func(batch *nftables.Conn, chain *nftables.Chain) error {
		declared := declare(set)
		declared.Table = chain.Table
		err := batch.AddSet(declared, nil)
		batch.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: rule})
		return err
	})
}

func (t *Tables) try(family nftables.TableFamily, fill func(*nftables.Conn, *nftables.Chain) error) bool {
	// A kernel with no nftables answers a batch only once, and the library would wait for more.
	if _, err := t.conn.Generation(); err != nil {
		return false
	}
	scratch := &nftables.Table{Family: family, Name: "cleat_probe"}
	return t.conn.Commit(func(batch *nftables.Conn) error {
		batch.AddTable(scratch)
		defer batch.DelTable(scratch)
		return fill(batch, batch.AddChain(&nftables.Chain{Table: scratch, Name: "probe", Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityFilter}))
	}) == nil
}

// Handle takes one nftables event, and reports whether Intact should be asked.
func (t *Tables) Handle(event kernel.Event) bool {
	if id, _ := nft.TableOf(event); id.IsPolicy() && event.Sender != t.port.Load() {
		t.tampered.Store(true)
		return true
	} else if event.Type == kernel.Overrun {
		t.unsure.Store(true)
		return true
	}
	return false
}

// Intact reports whether the tables are as they were written. If they may not be, certain says that an event showed another
// program changing them.
func (t *Tables) Intact() (intact, certain bool) {
	unsure := t.unsure.Swap(false)
	if t.tampered.Swap(false) {
		return false, true
	} else if !unsure {
		return true, true
	}
	now, err := t.conn.Generation()
	return err == nil && now == t.generation, false
}

// Save is Write, and also puts the change in the host's journal. A failure to write the journal does not keep the rules from
// the kernel. Saved reports it.
func (t *Tables) Save(book *ledger.Ledger, change Change) error {
	lock, err := book.LockPolicy()
	if err == nil {
		defer lock.Release()
	}
	t.journal.path = book.PolicyJournal()
	if err := errors.Join(book.DropCache(verifiedCache), t.journal.record(change)); err != nil || change.Replace {
		t.journalErr = err
	}
	return t.Write(change)
}

// Saved fails unless the journal has all that was saved. The next whole load begins it again.
func (t *Tables) Saved() error {
	if t.journalErr == nil && !t.journal.complete() {
		return fmt.Errorf("%s has been deleted or changed", t.journal.path)
	}
	return t.journalErr
}

// Keys lists the keys of a set's elements.
func (t *Tables) Keys(set Name) (keys []Key, _ error) {
	elements, err := t.conn.Elements(idOf(set.Bridge), set.Text)
	for _, element := range elements {
		keys = append(keys, Key(element.Key))
	}
	return keys, err
}

// Write makes a change. Packets see all of it or none.
func (t *Tables) Write(change Change) error {
	const needs = "NetworkPolicy needs nftables (modules nf_tables, nft_ct, nft_fib_inet, nft_log, nfnetlink_log and nft_limit)"
	if kernel.NFTables.Disabled() {
		return errors.New(needs + ", which CLEAT_WITHOUT withholds")
	}
	if !change.Replace {
		return t.commit(change, nil)
	}
	// Reloading in place fails if the table has a set of another type, or a chain on another hook. The table is then
	// recreated.
	if t.commit(change, reloadInPlace) == nil {
		return nil
	} else if err := t.commit(change, recreate); err != nil {
		return fmt.Errorf("%s: %w", needs, err)
	}
	return nil
}

// clearing queues what frees a table for a whole load, and adds to the change what must follow.
type clearing func(batch *nftables.Conn, bridge bool, change *Change) error

func (t *Tables) commit(change Change, prepare clearing) error {
	port, portErr := t.conn.Port()
	t.port.Store(port)
	before, err := t.conn.Generation()
	if err = errors.Join(portErr, err); err == nil {
		err = t.conn.Commit(func(batch *nftables.Conn) (err error) {
			for _, bridge := range []bool{false, true} {
				if prepare != nil && slices.ContainsFunc(change.AddChains, func(c Chain) bool { return c.Bridge == bridge }) {
					err = errors.Join(err, prepare(batch, bridge, &change))
				}
			}
			return errors.Join(err, queue(batch, change))
		})
	}
	if err != nil {
		// One refusal brings another for each message that depends on it.
		first, _, _ := strings.Cut(err.Error(), "\n")
		return fmt.Errorf("write nftables table %s: %s", nft.Policy, first)
	}
	t.generation = before + 1
	return nil
}

// Counted returns the packets that the counters of a chain have seen since the last whole load.
func (t *Tables) Counted(chain Name) (uint64, error) {
	return t.conn.Counted(idOf(chain.Bridge), chain.Text)
}
