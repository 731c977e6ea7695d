package ruleset

import (
	"errors"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
)

// reloadInPlace reloads a table but keeps its base chains and sets. If those were replaced, a packet in flight could pass the
// new ones before the transaction commits and the old ones after it, and so meet no rule at all.
func reloadInPlace(batch *nftables.Conn, bridge bool, change *Change) error {
	table := batch.AddTable(tableOf(bridge))
	chains, err := batch.ListChainsOfTableFamily(table.Family)
	chains = slices.DeleteFunc(chains, func(chain *nftables.Chain) bool { return chain.Table.Name != table.Name })
	if len(chains) == 0 {
		return errors.Join(err, recreate(batch, bridge, change))
	}
	batch.FlushTable(table)
	wantedChains, wantedSets := map[Name]bool{}, map[Name]bool{}
	for _, chain := range change.AddChains {
		wantedChains[chain.Name] = true
	}
	for _, set := range change.AddSets {
		wantedSets[set.Name] = true
	}
	for _, chain := range chains {
		if name := (Name{Bridge: bridge, Text: chain.Name}); !wantedChains[name] {
			change.RemoveChains = append(change.RemoveChains, name)
		}
	}
	sets, err := batch.GetSets(table)
	for _, set := range sets {
		name := Name{Bridge: bridge, Text: set.Name}
		// A packet in flight may still meet a rule that denies by an unwanted set, so that is deleted with its elements. A map
		// must let go of its chains first.
		if !set.HasTimeout && (wantedSets[name] || set.IsMap) {
			change.EmptySets = append(change.EmptySets, name)
		}
		if !wantedSets[name] {
			change.RemoveSets = append(change.RemoveSets, name)
		}
	}
	return err
}

func recreate(batch *nftables.Conn, bridge bool, _ *Change) error {
	// Adding it first lets the deletion succeed.
	batch.DelTable(batch.AddTable(tableOf(bridge)))
	batch.AddTable(tableOf(bridge))
	return nil
}

func chainOf(name Name) *nftables.Chain {
	return &nftables.Chain{Table: tableOf(name.Bridge), Name: name.Text}
}

func setOf(name Name) *nftables.Set {
	return &nftables.Set{Table: tableOf(name.Bridge), Name: name.Text}
}

func queue(batch *nftables.Conn, change Change) (err error) {
	for _, set := range change.AddSets {
		err = errors.Join(err, batch.AddSet(declare(set), nil))
	}
	queueChains(batch, change.AddChains)
	for _, name := range change.EmptySets {
		batch.FlushSet(setOf(name))
	}
	err = errors.Join(err, queueElements(change.RemoveElements, false, batch.SetDeleteElements),
		queueElements(change.AddElements, true, batch.SetAddElements), queueElements(change.Learned, false, batch.SetAddElements))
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

func declare(set Set) *nftables.Set {
	declared := setOf(set.Name)
	fields := nftables.ConcatSetTypeElements(nftables.SetDatatype{Name: strings.Join(set.Key, " . ")})
	if declared.KeyType = fields[0]; len(fields) > 1 {
		declared.KeyType = nftables.MustConcatSetType(fields...)
	} else if declared.KeyType == nftables.TypeIFName {
		declared.KeyByteOrder = binaryutil.NativeEndian
	}
	declared.Interval, declared.Timeout = set.Intervals, set.Timeout
	if set.Timeout != 0 {
		// The kernel's own limit for a set that packets update is 65,535.
		declared.HasTimeout, declared.Dynamic, declared.Size = true, true, 1<<22
	}
	if set.Verdicts {
		declared.IsMap, declared.DataType = true, nftables.TypeVerdict
	}
	return declared
}

func queueChains(batch *nftables.Conn, chains []Chain) {
	for _, chain := range chains {
		added := chainOf(chain.Name)
		if chain.Hook != nil {
			added.Type, added.Hooknum, added.Priority, added.Policy = nftables.ChainTypeFilter, chain.Hook, &chain.Priority, new(nftables.ChainPolicyAccept)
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
func queueElements(elements []Element, withVerdicts bool, send func(*nftables.Set, []nftables.SetElement) error) (err error) {
	bySet := map[Name][]*Element{}
	for i := range elements {
		element := &elements[i]
		bySet[element.Set] = append(bySet[element.Set], element)
	}
	for name, all := range bySet {
		for some := range slices.Chunk(all, 300) {
			encoded := make([]nftables.SetElement, 0, len(some))
			for _, element := range some {
				one := nftables.SetElement{Key: []byte(element.Key)}
				if withVerdicts && element.Chain != "" {
					one.VerdictData = &expr.Verdict{Kind: expr.VerdictJump, Chain: element.Chain}
				}
				if encoded = append(encoded, one); element.End != "" {
					encoded = append(encoded, nftables.SetElement{Key: []byte(element.End), IntervalEnd: true})
				}
			}
			err = errors.Join(err, send(setOf(name), encoded))
		}
	}
	return err
}
