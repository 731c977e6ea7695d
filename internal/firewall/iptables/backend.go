// Package iptables keeps Cleat's own chains in either back end of iptables, with
// one iptables-restore for each change.
package iptables

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Backend is the model.Backend for one back end and family.
type Backend struct {
	Driver ledger.Driver
	Family kernel.Family
	// Blocks says that forwarded traffic needs an accept here, whichever driver does NAT.
	Blocks bool

	tool  Tool
	saved Saved
}

type chain struct{ table, name string }

func (c chain) Label() model.Label { return model.Label{Key: "-t " + c.table + " -N " + c.name} }

// position is where in its chain a rule goes. Rules are written in this order.
type position int

const (
	beforeCatchAll position = iota
	first
	last
)

// rule is recognised by its comment, "cleat:OWNER:HASH", as iptables respells all else.
type rule struct {
	chain    chain
	position position
	owner    ledger.Tag
	comment  string
	text     string
	// needs is a chain of the administrator's, which is made if missing and never changed.
	needs string
	// misplaced is the label's value.
	misplaced string
}

const commentPrefix = "cleat:"

func (c chain) rule(at position, owner ledger.Tag, words ...string) rule {
	comment := commentPrefix + string(owner) + ":" + model.Hash(join(words))
	return rule{chain: c, position: at, owner: owner, comment: comment, text: join(words) + " -m comment --comment " + comment}
}

func (r rule) Label() model.Label {
	return model.Label{Key: r.chain.table + " " + r.chain.name + " " + cmp.Or(r.comment, r.text), Value: r.misplaced, Owner: r.owner}
}

func (r rule) String() string { return "-t " + r.chain.table + " -A " + r.chain.name + " " + r.text }

func (b *Backend) load() (err error) {
	if b.tool == (Tool{}) {
		if b.tool, err = FindTool(b.Driver, b.Family); err != nil {
			return err
		}
	}
	b.saved, err = b.tool.Save()
	return err
}

// Read implements model.Backend.
func (b *Backend) Read() (items []model.Item, err error) {
	if err := b.load(); err != nil {
		return nil, err
	}
	catchAll, _ := b.saved.outline(forwardChain.table).CatchAll(forwardChain.name)
	for table, chains := range b.saved {
		for name, saved := range chains {
			if model.Own(name) {
				items = append(items, chain{table, name})
			}
			for i, line := range saved.Rules {
				if !model.Own(name) && !model.Own(line.Target()) {
					continue
				}
				found := ruleOf(chain{table, name}, line)
				if found.chain == forwardChain && i > catchAll {
					found.misplaced = "never reached"
				} else if found.comment == acceptHook.comment && i < catchAll-1 {
					found.misplaced = model.Untidy // It would override the denials after it.
				}
				items = append(items, found)
			}
		}
	}
	return items, nil
}

func ruleOf(in chain, line Line) rule {
	found := rule{chain: in, text: line.Text}
	// The last comment is Cleat's: a user's conditions may have one too.
	for _, word := range line.words {
		if rest, ok := strings.CutPrefix(word, commentPrefix); ok {
			owner, _, _ := strings.Cut(rest, ":")
			found.comment, found.owner = word, ledger.Tag(owner)
		}
	}
	if _, ok := ledger.ParseTag(string(found.owner)); !ok {
		found.owner = ""
	}
	return found
}

// Write implements model.Backend.
func (b *Backend) Write(change model.Change) error {
	if b.saved == nil {
		if err := b.load(); err != nil {
			return err
		}
	}
	script := b.script(change)
	b.saved = nil
	if err := b.tool.Restore(script); err != nil {
		return fmt.Errorf("write Cleat's %s chains in %s: %w", b.Family, b.Driver, err)
	}
	return nil
}

func (b *Backend) script(change model.Change) Script {
	script := Script{}
	removed := model.Only[rule](change.Remove)
	for _, r := range removed {
		script.Add(r.chain.table, "-D", r.chain.name, r.text)
	}
	for _, c := range model.Only[chain](change.Remove) {
		script.Add(c.table, "-X", c.name)
	}
	for _, c := range model.Only[chain](change.Add) {
		script.Add(c.table, "-N", c.name)
	}
	added := model.Only[rule](change.Add)
	slices.SortStableFunc(added, func(a, b rule) int { return cmp.Compare(a.position, b.position) })
	for _, r := range added {
		if r.needs != "" && b.saved[r.chain.table][r.needs] == nil {
			script.Add(r.chain.table, "-N", r.needs)
		}
		switch r.position {
		case first:
			script.Add(r.chain.table, "-I", r.chain.name, r.text)
		case last:
			script.Add(r.chain.table, "-A", r.chain.name, r.text)
		case beforeCatchAll:
			script.Add(r.chain.table, "-I", r.chain.name, strconv.Itoa(b.catchAllNumber(removed)), r.text)
		}
	}
	return script
}

// catchAllNumber returns the rule number that FORWARD's catch-all has once removed are gone.
func (b *Backend) catchAllNumber(removed []rule) int {
	index, _ := b.saved.outline(forwardChain.table).CatchAll(forwardChain.name)
	number := index + 1
	removed = slices.Clone(removed)
	for i := range index {
		key := ruleOf(forwardChain, b.saved[forwardChain.table][forwardChain.name].Rules[i]).Label().Key
		if at := slices.IndexFunc(removed, func(r rule) bool { return r.Label().Key == key }); at >= 0 {
			removed, number = slices.Delete(removed, at, at+1), number-1
		}
	}
	return number
}
