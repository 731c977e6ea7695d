package nft

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Opening is the model.Backend that lets containers' traffic through another program's table. An accept
// in one table never overrides a drop in another, so Cleat's chains and sets must be in that table.
// One jump leads to them from just before each final drop, which leaves every denial in force.
type Opening struct {
	part
	// forward names the base chains that need an accept.
	forward []string
}

// NewOpening returns the back end for a table. With no chains to open, it only removes what is there.
func NewOpening(conn *Conn, id TableID, forward []string) *Opening {
	return &Opening{part{conn, id}, forward}
}

const (
	addressesChain = model.OpeningPrefix + "FORWARD"
	podsChain      = model.OpeningPrefix + "PODS"
)

var forwarded = map[kernel.Family]*set{
	kernel.IPv4: declare(model.OpeningPrefix+"ADDRESSES4", nftables.SetDatatype{}, nftables.TypeIPAddr),
	kernel.IPv6: declare(model.OpeningPrefix+"ADDRESSES6", nftables.SetDatatype{}, nftables.TypeIP6Addr),
}

// jump leads the packets of a base chain to a chain of Cleat's.
type jump struct {
	base, target string

	// These are set in one that was read. misplaced is the label's value.
	at        ForeignRule
	misplaced string
}

func (j jump) Label() model.Label {
	return model.Label{Key: "rule in chain " + j.base + ": jump " + j.target, Value: j.misplaced}
}

// families returns those whose packets pass the table.
func (o *Opening) families() []kernel.Family {
	if o.id.Family == nftables.TableFamilyINet {
		return kernel.Families
	}
	return []kernel.Family{kernel.Family(o.id.Family)}
}

// accept matches the family only in a table of both, as nft would refuse to load the listing of any other.
func (o *Opening) accept(purpose string, family kernel.Family, matches ...stmt.Clause) rule {
	if o.id.Family == nftables.TableFamilyINet {
		matches = slices.Insert(matches, 0, stmt.IsFamily(family))
	}
	return newRule(purpose, append(matches, stmt.Accept)...)
}

// Render implements model.Backend.
func (o *Opening) Render(rules model.Rules) (items []model.Item) {
	switch {
	case len(o.forward) == 0:
		return nil
	case rules.Node != nil:
		return o.cluster(*rules.Node)
	case rules.Forward == nil || rules.Forward.AdminChain == "":
		return nil
	}
	for _, family := range o.families() {
		for _, address := range kernel.OfFamily(rules.Forward.Addresses, family) {
			items = append(items, element{set: forwarded[family], key: address.Addr().AsSlice(), owner: rules.Owner})
		}
	}
	if len(items) == 0 {
		return nil
	}
	own := chain{name: addressesChain}
	for _, family := range o.families() {
		addresses := forwarded[family]
		to := stmt.MemberOf(addresses.name, stmt.Destination(family))
		items = append(items, addresses)
		own.rules = append(own.rules,
			o.accept("from containers", family, stmt.MemberOf(addresses.name, stmt.Source(family))),
			o.accept("replies", family, to, stmt.InState(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)),
			o.accept("published ports", family, to, stmt.Translated))
	}
	return append(items, o.reached(own)...)
}

func (o *Opening) cluster(node ledger.Node) (items []model.Item) {
	own := chain{name: node.Slot.Mark(podsChain, "_")}
	for _, family := range o.families() {
		networks := newNetworkSet(node, family)
		if !node.Forward || len(networks.ranges) == 0 {
			continue
		}
		networks.name = model.OpeningPrefix + strings.ToUpper(networks.name)
		items = append(items, networks)
		own.rules = append(own.rules,
			o.accept("from pods", family, stmt.MemberOf(networks.name, stmt.Source(family))),
			o.accept("to pods", family, stmt.MemberOf(networks.name, stmt.Destination(family))))
	}
	if len(items) == 0 {
		return nil
	}
	return append(items, o.reached(own)...)
}

// reached returns a chain with the jumps to it.
func (o *Opening) reached(own chain) []model.Item {
	items := []model.Item{own}
	for _, base := range o.forward {
		items = append(items, jump{base: base, target: own.name})
	}
	return items
}

// Read implements model.Backend.
func (o *Opening) Read() ([]model.Item, error) { return o.read(o.frameWithJumps()) }

// Skim implements model.Skimmer.
func (o *Opening) Skim() (stamp uint64, elements int, err error) { return skim(o.frameWithJumps()) }

func (o *Opening) frameWithJumps() (frame, error) {
	f, err := o.frame()
	ruleset, peekErr := o.conn.Peek()
	if err = errors.Join(err, peekErr); err != nil {
		return f, err
	}
	for _, base := range ruleset.Forward[o.id] {
		f.items = append(f.items, jumpsFrom(ruleset.Tables[o.id], base)...)
	}
	return f, ruleset.Err
}

// spot returns where a base chain's jumps belong: in a chain, at an index from first up to that of the drop.
// They go ahead of the rules that log what is about to be dropped.
func spot(table model.Table, base string) (chain string, first, drop int) {
	chain, drop = table.FinalDrop(base)
	rules := table.Rules(chain)
	for first = drop; first > 0 && (rules[first-1].OnlyLogs || model.Ours(rules[first-1].Verdict)); {
		first--
	}
	return chain, first, drop
}

// jumpsFrom finds the jumps that any packet of a base chain can come to, if nothing drops it first.
func jumpsFrom(table model.Table, base string) (items []model.Item) {
	right, first, drop := spot(table, base)
	chains := []string{base}
	for next := 0; next < len(chains); next++ {
		in := chains[next]
		catchAll, _ := table.CatchAll(in)
		for i, rule := range table.Rules(in) {
			if !model.Opens(rule.Verdict) {
				if !rule.Conditional && table[rule.Verdict] != nil && !model.Ours(rule.Verdict) && !slices.Contains(chains, rule.Verdict) {
					chains = append(chains, rule.Verdict)
				}
				continue
			}
			found := jump{base: base, target: rule.Verdict, at: RuleIn(in, rule)}
			if i > catchAll || rule.Conditional {
				found.misplaced = model.Unreached
			} else if in != right || i < first || i > drop {
				found.misplaced = model.Untidy // It would override the denials after it.
			}
			items = append(items, found)
		}
	}
	return items
}

// Write implements model.Backend. It adds before it removes a jump, so one that moves is never missing.
func (o *Opening) Write(change model.Change) error {
	if err := o.write(change); err != nil {
		return fmt.Errorf("let containers through nftables table %s: %w", o.id, err)
	}
	return nil
}

func (o *Opening) write(change model.Change) error {
	var (
		stale []ForeignRule
		early model.Change
		// A set goes together with the chain that uses it, by which the next call would find it.
		ending, sets []string
	)
	for _, item := range change.Remove {
		switch item := item.(type) {
		case jump:
			if item.at.Handle != 0 { // One that was rendered, and not read, goes with its chain.
				stale = append(stale, item.at)
			}
		case chain:
			if slices.ContainsFunc(model.Only[chain](change.Add), func(added chain) bool { return added.name == item.name }) {
				early.Remove = append(early.Remove, item)
			} else {
				ending = append(ending, item.name)
			}
		case *set:
			sets = append(sets, item.name)
		default:
			early.Remove = append(early.Remove, item)
		}
	}
	early.Add = change.Add
	if err := o.commit(early); err != nil {
		return err
	}
	return o.conn.Delete(o.id, stale, ending, sets...)
}

// commit makes a change that deletes no rule of the table's own chains.
func (o *Opening) commit(change model.Change) error {
	jumps, err := o.placeJumps(model.Only[jump](change.Add))
	if err != nil {
		return err
	}
	in := o.id.library()
	return o.conn.Commit(func(batch *nftables.Conn) error {
		err := errors.Join(queueRemovals(batch, in, change), queueAdditions(batch, in, change.Add))
		for _, rule := range jumps {
			if rule.Position == 0 {
				batch.AddRule(rule)
			} else {
				batch.InsertRule(rule)
			}
		}
		return err
	})
}

// placeJumps gives each the handle of the table's rule that it goes before, or none for the end of its chain.
func (o *Opening) placeJumps(jumps []jump) (rules []*nftables.Rule, err error) {
	if len(jumps) == 0 {
		return nil, nil
	}
	ruleset, err := o.conn.Peek()
	if err != nil {
		return nil, err
	}
	table := ruleset.Tables[o.id]
	for _, j := range jumps {
		in, first, _ := spot(table, j.base)
		added := newRule("containers, kept by Cleat", stmt.Jump(j.target)).library(o.id.library(), chain{name: in})
		for _, next := range table.Rules(in)[first:] {
			if !model.Opens(next.Verdict) {
				added.Position = cmp.Or(added.Position, next.Handle)
			}
		}
		rules = append(rules, added)
	}
	return rules, ruleset.Err
}
