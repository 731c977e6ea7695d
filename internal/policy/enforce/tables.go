// Package enforce is the kernel's side of NetworkPolicy: its tables, its tracked connections and its log.
package enforce

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"github.com/cleatnet/cleat/internal/firewall/nft"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/policy"
)

// Tables writes them. Only Heed may be called concurrently.
type Tables struct {
	conn nft.Conn
	// generation is nftables' after the last write.
	generation uint32
	port       atomic.Uint32
	// tampered says that another program has changed the tables, and unsure that notices were lost.
	tampered, unsure atomic.Bool
}

// Close leaves the tables in force.
func (t *Tables) Close() { t.conn.Close() }

func tableOf(bridge bool) *nftables.Table {
	id := nft.Policy
	if bridge {
		id = nft.BridgePolicy
	}
	return &nftables.Table{Family: id.Family, Name: id.Name}
}

// CanFilterBridges tries, in a transaction that leaves nothing.
func (t *Tables) CanFilterBridges() bool {
	scratch := &nftables.Table{Family: nftables.TableFamilyBridge, Name: "cleat_probe"}
	return t.conn.Commit(func(batch *nftables.Conn) error {
		batch.AddTable(scratch)
		batch.AddChain(&nftables.Chain{Table: scratch, Name: "probe", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityFilter})
		batch.DelTable(scratch)
		return nil
	}) == nil
}

// Heed takes one of nftables' notices, and reports whether Intact should be asked.
func (t *Tables) Heed(notice kernel.Notice) bool {
	if id, _ := nft.TableOf(notice); id.IsPolicy() && notice.Sender != t.port.Load() {
		t.tampered.Store(true)
		return true
	} else if notice.Type == kernel.Overrun {
		t.unsure.Store(true)
		return true
	}
	return false
}

// Intact reports whether the tables are as they were written. If not, certain says that somebody was seen to change them.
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

// Write makes a change. Packets see all of it or none.
func (t *Tables) Write(change policy.Change) error {
	const needs = "NetworkPolicy needs nftables (modules nf_tables, nft_ct, nft_log, nfnetlink_log and nft_limit)"
	if kernel.NFTables.Withheld() {
		return errors.New(needs + ", which CLEAT_WITHOUT withholds")
	}
	port, portErr := t.conn.Port()
	t.port.Store(port)
	before, err := t.conn.Generation()
	if err = errors.Join(portErr, err); err == nil {
		err = t.conn.Commit(func(batch *nftables.Conn) error { return queue(batch, change) })
	}
	if err != nil && change.Replace {
		return fmt.Errorf("%s: %w", needs, err)
	} else if err != nil {
		return fmt.Errorf("write nftables table %s: %w", nft.Policy, err)
	}
	t.generation = before + 1
	return nil
}

// Denied returns the packets that were denied for a reason, since the tables were made.
func Denied(reason string) (uint64, error) {
	var conn nft.Conn
	defer conn.Close()
	routed, routedErr := conn.Counted(nft.Policy, policy.DeniedChain(reason))
	bridged, err := conn.Counted(nft.BridgePolicy, policy.DeniedChain(reason))
	return routed + bridged, errors.Join(routedErr, err)
}

func chainOf(name policy.Name) *nftables.Chain {
	return &nftables.Chain{Table: tableOf(name.Bridge), Name: name.Text}
}

func setOf(name policy.Name) *nftables.Set {
	return &nftables.Set{Table: tableOf(name.Bridge), Name: name.Text}
}

func queue(batch *nftables.Conn, change policy.Change) (err error) {
	for _, bridge := range []bool{false, true} {
		if change.Replace && slices.ContainsFunc(change.AddChains, func(c policy.Chain) bool { return c.Bridge == bridge }) {
			// Adding it first lets the deletion succeed.
			batch.DelTable(batch.AddTable(tableOf(bridge)))
			batch.AddTable(tableOf(bridge))
		}
	}
	for _, set := range change.AddSets {
		err = errors.Join(err, batch.AddSet(declare(set), nil))
	}
	queueChains(batch, change.AddChains)
	for _, name := range change.EmptySets {
		batch.FlushSet(setOf(name))
	}
	err = errors.Join(err, queueElements(change.RemoveElements, false, batch.SetDeleteElements), queueElements(change.AddElements, true, batch.SetAddElements))
	// One may jump to another.
	for _, name := range change.RemoveChains {
		batch.FlushChain(chainOf(name))
	}
	for _, name := range change.RemoveChains {
		batch.DelChain(chainOf(name))
	}
	for _, name := range change.RemoveSets {
		batch.DelSet(setOf(name))
	}
	return err
}

func declare(set policy.Set) *nftables.Set {
	declared := setOf(set.Name)
	if declared.KeyType = set.Key[0]; len(set.Key) > 1 {
		declared.KeyType = nftables.MustConcatSetType(set.Key...)
	} else if declared.KeyType == nftables.TypeIFName {
		declared.KeyByteOrder = binaryutil.NativeEndian
	}
	if set.Verdicts {
		declared.IsMap, declared.DataType = true, nftables.TypeVerdict
	}
	return declared
}

func queueChains(batch *nftables.Conn, chains []policy.Chain) {
	for _, chain := range chains {
		added := chainOf(chain.Name)
		if chain.Hook != nil {
			added.Type, added.Hooknum, added.Priority = nftables.ChainTypeFilter, chain.Hook, &chain.Priority
		}
		batch.AddChain(added)
	}
	for _, chain := range chains {
		in := chainOf(chain.Name)
		for i, expressions := range chain.Rules {
			rule := &nftables.Rule{Table: in.Table, Chain: in, Exprs: expressions}
			if i == 0 && chain.Comment != "" {
				rule.UserData = userdata.AppendString(nil, userdata.TypeComment, chain.Comment)
			}
			batch.AddRule(rule)
		}
	}
}

// queueElements sends few enough at a time for one message. The library silently drops those that overflow it.
func queueElements(elements []policy.Element, withVerdicts bool, send func(*nftables.Set, []nftables.SetElement) error) (err error) {
	bySet := map[policy.Name][]policy.Element{}
	for _, element := range elements {
		bySet[element.Set] = append(bySet[element.Set], element)
	}
	for name, all := range bySet {
		for some := range slices.Chunk(all, 300) {
			encoded := make([]nftables.SetElement, len(some))
			for i, element := range some {
				if encoded[i].Key = []byte(element.Key); withVerdicts && element.Chain != "" {
					encoded[i].VerdictData = &expr.Verdict{Kind: expr.VerdictJump, Chain: element.Chain}
				}
			}
			err = errors.Join(err, send(setOf(name), encoded))
		}
	}
	return err
}
