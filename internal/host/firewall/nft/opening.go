package nft

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Opening is the model.Backend that lets containers' traffic through another program's table. An accept
// in one table never overrides a drop in another, so Cleat's chains and sets must be in that table.
// One jump leads to them from just before each final drop, which leaves every denial in force.
type Opening struct {
	ownObjects
	shape model.Shape
}

// NewOpening returns the back end for a table. With no chains to open, it only removes what is there.
func NewOpening(conn *Conn, id TableID, shape model.Shape) *Opening {
	return &Opening{ownObjects{conn, id}, shape}
}

const (
	addressesChain = model.OpeningPrefix + "FORWARD"
	podsChain      = model.OpeningPrefix + "PODS"
	// These end the names of the two chains that stand in for one of those where a model.Path has a Gate.
	markSuffix, gateSuffix = "_MARK", "_GATE"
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

// flow is some traffic to accept.
type flow struct {
	purpose string
	matches stmt.Clause
}

// flow matches the family only in a table of both, as nft would refuse to load the listing of any other.
func (o *Opening) flow(purpose string, family kernel.Family, matches ...stmt.Clause) flow {
	if o.id.Family == nftables.TableFamilyINet {
		matches = slices.Insert(matches, 0, stmt.IsFamily(family))
	}
	return flow{purpose, slices.Concat(matches...)}
}

// outbound returns what the members of a set may send. Behind a kill switch, they open no connection by another link than its
// tunnels.
func (o *Opening) outbound(purpose string, family kernel.Family, set string) (flows []flow) {
	from := stmt.MemberOf(set, stmt.Source(family))
	if !o.shape.Confined {
		return []flow{o.flow(purpose, family, from)}
	}
	for _, tunnel := range o.shape.Tunnels {
		flows = append(flows, o.flow(purpose+", by the VPN", family, from, stmt.LeavesBy(tunnel)))
	}
	return append(flows,
		o.flow(purpose+", to each other", family, from, stmt.MemberOf(set, stmt.Destination(family))),
		o.flow(purpose+", in reply", family, from, stmt.IsReply))
}

// Render implements model.Backend.
func (o *Opening) Render(rules model.Rules) (items []model.Item) {
	switch {
	case len(o.shape.Paths) == 0:
		return nil
	case rules.Node != nil:
		return o.cluster(*rules.Node)
	case rules.Forward == nil || rules.Forward.AdminChain == "":
		return nil
	}
	for _, family := range o.id.Families() {
		for _, address := range kernel.OfFamily(rules.Forward.Addresses, family) {
			items = append(items, element{set: forwarded[family], key: address.Addr().AsSlice(), owner: rules.Owner})
		}
	}
	if len(items) == 0 {
		return nil
	}
	var flows []flow
	for _, family := range o.id.Families() {
		addresses := forwarded[family]
		to := stmt.MemberOf(addresses.name, stmt.Destination(family))
		items = append(items, addresses)
		flows = append(append(flows, o.outbound("from containers", family, addresses.name)...),
			o.flow("replies", family, to, stmt.InState(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)),
			o.flow("published ports", family, to, stmt.Translated))
	}
	return append(items, o.reached(addressesChain, flows)...)
}

func (o *Opening) cluster(node ledger.Node) (items []model.Item) {
	var flows []flow
	for _, family := range o.id.Families() {
		networks := newNetworkSet(node, family)
		if !node.Forward || len(networks.ranges) == 0 {
			continue
		}
		networks.name = model.OpeningPrefix + strings.ToUpper(networks.name)
		items = append(items, networks)
		flows = append(append(flows, o.outbound("from pods", family, networks.name)...),
			o.flow("to pods", family, stmt.MemberOf(networks.name, stmt.Destination(family))))
	}
	if len(items) == 0 {
		return nil
	}
	return append(items, o.reached(node.Slot.Mark(podsChain, "_"), flows)...)
}

// reached returns the chains that accept some flows, with the jumps to them.
func (o *Opening) reached(name string, flows []flow) (items []model.Item) {
	lead := func(base, target string, actions ...stmt.Clause) {
		own := chain{name: target}
		for _, action := range actions {
			for _, one := range flows {
				own.rules = append(own.rules, newRule(one.purpose, one.matches, action))
			}
		}
		items = append(items, own, jump{base: base, target: target})
	}
	for _, base := range slices.Sorted(maps.Keys(o.shape.Paths)) {
		if o.shape.Paths[base].Gate == "" {
			lead(base, name, stmt.Accept)
			continue
		}
		var marking, accepting []stmt.Clause
		for _, mark := range model.GateMarks {
			marking = append(marking, slices.Concat(matchMarks(mark.Free), stmt.SetMarkBits(mark.Value, mark.Mask)))
			accepting = append(accepting, slices.Concat(matchMarks(mark.Set), stmt.SetMarkBits(0, mark.Mask), stmt.Accept))
		}
		// The gate matches the flows again, so that another program's use of the mark opens nothing else.
		lead(base, name+markSuffix, marking...)
		lead(base, name+gateSuffix, accepting...)
	}
	return model.Unique(items)
}

func matchMarks(matches []model.MarkMatch) (all stmt.Clause) {
	for _, match := range matches {
		op := expr.CmpOpEq
		if match.Negated {
			op = expr.CmpOpNeq
		}
		all = append(all, stmt.Mark.Masked(stmt.Word(match.Mask), op, stmt.Word(match.Value))...)
	}
	return all
}

// Read implements model.Backend.
func (o *Opening) Read() ([]model.Item, error) { return o.read(o.layoutWithJumps()) }

// QuickCheck implements model.QuickChecker.
func (o *Opening) QuickCheck() (stamp uint64, elements int, err error) {
	return quickStamp(o.layoutWithJumps())
}

func (o *Opening) layoutWithJumps() (layout, error) {
	f, err := o.layout()
	ruleset, peekErr := o.conn.Peek()
	if err = errors.Join(err, peekErr); err != nil {
		return f, err
	}
	table := ruleset.Tables[o.id]
	var searched []string
	for _, base := range ruleset.Forward[o.id] {
		jumps, chains := jumpsFrom(table, base)
		f.items, searched = append(f.items, jumps...), append(searched, chains...)
	}
	// A chain that has left the way to the final drop may still be where a denial sends packets.
	if table.HasOtherJumps(searched, model.Opens) {
		for name := range table {
			for _, rule := range table.Rules(name) {
				if model.Opens(rule.Verdict) && !slices.Contains(searched, name) {
					f.items = append(f.items,
						jump{base: name, target: rule.Verdict, at: RuleIn(name, rule), misplaced: model.Unreached})
				}
			}
		}
	}
	return f, ruleset.Err
}

// jumpPosition returns where a jump belongs: in a chain, at an index from first up to that of the drop.
// They go ahead of the rules that log what is about to be dropped.
func jumpPosition(table model.Table, j jump) (chain string, first, drop int) {
	path := table.Path(j.base)
	if chain = path.Chain; strings.HasSuffix(j.target, gateSuffix) {
		chain = cmp.Or(path.Gate, chain)
	}
	drop, _ = table.CatchAll(chain)
	rules := table.Rules(chain)
	for first = drop; first > 0 && (rules[first-1].OnlyLogs || model.Ours(rules[first-1].Verdict)); {
		first--
	}
	return chain, first, drop
}

// jumpsFrom finds the jumps that any packet of a base chain can come to, if nothing drops it first, and the chains on its way.
func jumpsFrom(table model.Table, base string) (items []model.Item, chains []string) {
	chains = []string{base}
	for next := 0; next < len(chains); next++ {
		in := chains[next]
		catchAll, _ := table.CatchAll(in)
		for i, rule := range table.Rules(in) {
			if !model.Opens(rule.Verdict) {
				if !rule.Conditional && table[rule.Verdict] != nil &&
					!model.Ours(rule.Verdict) && !slices.Contains(chains, rule.Verdict) {
					chains = append(chains, rule.Verdict)
				}
				continue
			}
			found := jump{base: base, target: rule.Verdict, at: RuleIn(in, rule)}
			if right, first, drop := jumpPosition(table, found); i > catchAll || rule.Conditional {
				found.misplaced = model.Unreached
			} else if in != right || i < first || i > drop {
				found.misplaced = model.Untidy // It would override the denials after it.
			}
			items = append(items, found)
		}
	}
	return items, chains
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
	placed := map[[2]string]bool{}
	for _, j := range jumps {
		in, first, _ := jumpPosition(table, j)
		// Two base chains can share a gate.
		if placed[[2]string{in, j.target}] {
			continue
		}
		placed[[2]string{in, j.target}] = true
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
