package nft

import (
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ownObjects is Cleat's objects in one table. That is everything in Cleat's own table, and in another program's table the
// objects whose names have Cleat's prefix.
type ownObjects struct {
	conn *Conn
	id   TableID
}

func (p ownObjects) has(name string) bool { return p.id == Own || model.Opens(name) }

// layout is Cleat's objects in a table, without the elements of the sets.
type layout struct {
	items []model.Item
	// handles sums up the kernel's numbers for the table and its rules, which a reload changes.
	handles uint64
	// elements is the sets' count, or negative if the kernel does not tell.
	elements int
}

// Attributes that the unix package does not name yet.
const (
	// tableHandle is NFTA_TABLE_HANDLE, from Linux 4.16.
	tableHandle = 4
	// setCount is NFTA_SET_COUNT. An empty set may lack it.
	setCount = 20
)

func (p ownObjects) layout() (f layout, err error) {
	tables, err := p.conn.ask(unix.NFT_MSG_GETTABLE, 0, p.id.Family, named(unix.NFTA_TABLE_NAME, p.id.Name))
	if len(tables) == 0 {
		return f, err
	}
	if p.id == Own {
		f.items = append(f.items, tableItem{tables[0].At(unix.NFTA_TABLE_FLAGS).Number()})
	}
	f.handles = handleIn(tables[0].At(tableHandle)) << 32
	err = errors.Join(p.readChains(&f), p.readSets(&f))
	return f, err
}

// QuickCheck implements model.QuickChecker.
func (t *Table) QuickCheck() (stamp uint64, elements int, err error) { return quickStamp(t.layout()) }

func quickStamp(f layout, err error) (stamp uint64, elements int, _ error) {
	if f.handles>>32 == 0 {
		return 0, f.elements, err // Without the table's handle, a reload could pass for no change.
	}
	return model.Label{Value: fmt.Sprint(model.Sum(f.items), f.handles)}.Sum(), f.elements, err
}

// read adds the elements to a layout's items.
func (p ownObjects) read(f layout, err error) ([]model.Item, error) {
	items := f.items
	for _, s := range model.Only[*set](f.items) {
		if err == nil && known[s.name] != nil {
			var elements []model.Item
			elements, err = p.readElements(s)
			items = append(items, elements...)
		}
	}
	return items, err
}

func (p ownObjects) readChains(f *layout) error {
	all, err := p.conn.allChains()
	if err != nil {
		return err
	}
	var chains []chain
	for _, found := range all {
		if name := found.At(unix.NFTA_CHAIN_NAME).Text(); p.id == (TableID{found.family,
			found.At(unix.NFTA_CHAIN_TABLE).Text()}) && p.has(name) {
			chains = append(chains, chain{name: name, hook: hookOf(found)})
		}
	}
	rules, err := p.readRules(chains)
	rulesOf := map[string][]rule{}
	for _, found := range rules {
		f.handles += handleIn(found.At(unix.NFTA_RULE_HANDLE))
		if name := found.At(unix.NFTA_RULE_CHAIN).Text(); name != rangesChain {
			rulesOf[name] = append(rulesOf[name], rule{comment: commentIn(found.At(unix.NFTA_RULE_USERDATA))})
		}
	}
	for comment, handles := range rangeHandles(rules) {
		f.items = append(f.items, portRange{comment: comment, rules: len(handles)})
	}
	for _, c := range chains {
		c.rules = rulesOf[c.name]
		f.items = append(f.items, c)
	}
	return err
}

func hookOf(found object) *hook {
	at := found.At(unix.NFTA_CHAIN_HOOK)
	if at == nil {
		return nil
	}
	return &hook{
		kind:     nftables.ChainType(found.At(unix.NFTA_CHAIN_TYPE).Text()),
		number:   nftables.ChainHook(at.At(unix.NFTA_HOOK_HOOKNUM).Number()),
		priority: nftables.ChainPriority(at.At(unix.NFTA_HOOK_PRIORITY).Number()),
		policy:   nftables.ChainPolicy(found.At(unix.NFTA_CHAIN_POLICY).Number()),
	}
}

// readRules asks another program's table chain by chain, since it may hold any number of rules.
func (p ownObjects) readRules(chains []chain) (rules []object, err error) {
	inTable := named(unix.NFTA_RULE_TABLE, p.id.Name)
	if p.id == Own {
		return p.conn.ask(unix.NFT_MSG_GETRULE, netlink.Dump, p.id.Family, inTable)
	}
	for _, c := range chains {
		some, err := p.conn.ask(unix.NFT_MSG_GETRULE, netlink.Dump, p.id.Family, inTable, named(unix.NFTA_RULE_CHAIN, c.name))
		if err != nil {
			return nil, err
		}
		rules = append(rules, some...)
	}
	return rules, nil
}

func (p ownObjects) readSets(f *layout) error {
	sets, err := p.conn.ask(unix.NFT_MSG_GETSET, netlink.Dump, p.id.Family, named(unix.NFTA_SET_TABLE, p.id.Name))
	counted := false
	for _, found := range sets {
		name := found.At(unix.NFTA_SET_NAME).Text()
		switch {
		case found.At(unix.NFTA_SET_FLAGS).Number()&unix.NFT_SET_ANONYMOUS != 0: // It is part of a rule.
		case !p.has(name):
		case known[name] == nil:
			f.items = append(f.items, &set{name: name})
		default:
			f.items = append(f.items, known[name])
			f.elements += int(found.At(setCount).Number())
			counted = counted || found.At(setCount) != nil
		}
	}
	if !counted || kernel.SetCount.Disabled() {
		f.elements = -1
	}
	return err
}

func (p ownObjects) readElements(s *set) (items []model.Item, err error) {
	runs, err := p.conn.dumpElements(p.id, s.name)
	for _, run := range runs {
		for _, found := range run.At(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			item := element{
				set:   s,
				key:   found.At(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE),
				data:  found.At(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE),
				chain: verdictOf(found.At(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VERDICT)),
			}
			if tag, ok := ledger.ParseTag(commentIn(found.At(unix.NFTA_SET_ELEM_USERDATA))); ok {
				item.owner = tag
			}
			items = append(items, item)
		}
	}
	// A hash table that grows during the listing can repeat an element.
	return model.Unique(items), err
}
