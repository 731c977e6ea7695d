// Package iptables keeps Cleat's own chains in either back end of iptables, with
// one iptables-restore for each change. In iptables-nft it reads and deletes over netlink.
package iptables

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Backend is the model.Backend for one back end and family.
type Backend struct {
	Driver ledger.Driver
	Family kernel.Family
	// Blocks says that forwarded traffic needs an accept here, whichever driver does NAT.
	Blocks bool
	// HostDenies reports whether the host's own rules in INPUT or OUTPUT can drop anything. It is asked only on a node of
	// Calico's network.
	HostDenies func(chain string) bool
	// KubeProxyInNFT says that kube-proxy is in its nftables mode.
	KubeProxyInNFT bool
	// Native says that FORWARD is kept with nft, and so gets its accepts without iptables.
	Native bool
	// Path is zero unless denials come after FORWARD's last rule.
	Path model.Path
	model.Confinement
	// KillSwitch is the one that Cleat copies, if any.
	KillSwitch model.KillSwitch
	// Zoned says that a running firewalld keeps its zones here.
	Zoned bool
	// Uplinks are those of the family that the host routes by source.
	Uplinks []model.Uplink
	// CanMatchSets is asked only where the pod network has many ranges.
	CanMatchSets func() bool

	// NFT is the connection to the tables of iptables-nft.
	NFT *nft.Conn

	tool Tool
	// outlines are the tables by name, as of the last Read if nothing was written since.
	outlines map[string]model.Table
	// saved is the same in full, for iptables-legacy.
	saved Saved
	// found are the rules of Cleat's among them, for iptables-nft.
	found []rule
}

type chain struct{ table, name string }

func (c chain) Label() model.Label { return model.Label{Key: "-t " + c.table + " -N " + c.name} }

// position is where in its chain a rule goes. Rules are written in this order.
type position int

const (
	beforeCatchAll position = iota
	beforeHostRules
	first
	last
)

// rule is recognised by its comment, "cleat:OWNER:HASH", because iptables lists everything else in its own spelling.
type rule struct {
	chain    chain
	position position
	owner    ledger.Tag
	comment  string
	text     string
	// needs is a chain of somebody else's, which is made if missing and never changed.
	needs string
	// set is the IP set that it matches, if any.
	set networkSet
	// conditional says that some of the words are the user's.
	conditional bool
	// misplaced is the label's value.
	misplaced string
	// at is set for a rule that was read from iptables-nft.
	at nft.ForeignRule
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

func (b *Backend) findTool() (err error) {
	if b.tool == (Tool{}) {
		b.tool, err = FindTool(b.Driver, b.Family)
	}
	return err
}

// Read implements model.Backend.
func (b *Backend) Read() (items []model.Item, err error) {
	if b.Driver == ledger.IPTablesNFT {
		return b.readNFT()
	}
	if err := b.findTool(); err != nil {
		return nil, err
	}
	if b.saved, err = b.tool.Save(); err != nil {
		return nil, err
	}
	b.outlines = map[string]model.Table{}
	for table, chains := range b.saved {
		b.outlines[table] = b.saved.outline(table)
		for name, saved := range chains {
			if model.Own(name) {
				items = append(items, chain{table, name})
			}
			for i, line := range saved.Rules {
				if model.Own(name) || strings.Contains(line.Text, model.OwnPrefix) && model.Own(line.Target()) {
					items = append(items, b.placed(ruleOf(chain{table, name}, line), i))
				}
			}
		}
	}
	return items, nil
}

// placed marks a rule as misplaced if it was found at the wrong position in another program's filter chain.
func (b *Backend) placed(found rule, index int) rule {
	if found.chain.table != forwardChain.table || model.Own(found.chain.name) {
		return found
	}
	filter := b.outlines[forwardChain.table]
	catchAll, _ := filter.CatchAll(found.chain.name)
	foreign := func(r model.Rule) bool { return !model.Opens(r.Verdict) }
	if index > catchAll {
		found.misplaced = model.Unreached
	} else if !slices.Contains([]string{denyHook.comment, inputHook.comment, outputHook.comment}, found.comment) &&
		slices.ContainsFunc(filter.Rules(found.chain.name)[min(index+1, catchAll):catchAll], foreign) {
		found.misplaced = model.Untidy // It would override the denials after it.
	}
	return found
}

func ruleOf(in chain, line Line) rule {
	found := rule{chain: in, text: line.Text}
	// The last comment is Cleat's: a user's conditions may have one too.
	const option = "--comment "
	at := max(strings.LastIndex(line.Text, option+commentPrefix), strings.LastIndex(line.Text, option+`"`+commentPrefix))
	if at >= 0 {
		word, _, _ := strings.Cut(line.Text[at+len(option):], " ")
		found.comment = strings.Trim(word, `"`)
		owner, _, _ := strings.Cut(found.comment[len(commentPrefix):], ":")
		found.owner = ledger.Tag(owner)
	}
	if _, ok := ledger.ParseTag(string(found.owner)); !ok {
		found.owner = ""
	}
	return found
}

// Write implements model.Backend.
func (b *Backend) Write(change model.Change) error {
	if b.outlines == nil {
		if _, err := b.Read(); err != nil {
			return err
		}
	}
	defer func() { b.outlines, b.saved, b.found = nil, nil, nil }()
	if b.Driver == ledger.IPTablesNFT {
		return b.writeNFT(change)
	}
	return b.restore(change)
}

// restore makes a change with the host's program.
func (b *Backend) restore(change model.Change) error {
	if err := b.findTool(); err != nil {
		return err
	}
	if _, err := b.Fill(change.Add, nil); err != nil {
		return err
	}
	err := b.tool.Restore(b.script(change))
	if badWords(err) && slices.ContainsFunc(model.Only[rule](change.Add), func(r rule) bool { return r.conditional }) {
		return cni.InvalidConfig.Errorf("%s: %w", kernel.Pick(b.Family, "conditionsV4", "conditionsV6"), err)
	} else if err != nil {
		return fmt.Errorf("write Cleat's %s chains in %s: %w", b.Family, b.Driver, err)
	}
	return nil
}

// badWords reports whether iptables ended with its status for a rule that it cannot parse.
func badWords(err error) bool {
	exit, exited := errors.AsType[*exec.ExitError](err)
	return exited && exit.ExitCode() == 2
}

func (b *Backend) script(change model.Change) Script {
	script := Script{}
	removed := model.Only[rule](change.Remove)
	byChain := map[chain][]rule{}
	for _, r := range removed {
		byChain[r.chain] = append(byChain[r.chain], r)
	}
	for c, rules := range byChain {
		b.remove(script, c, rules)
	}
	for _, c := range model.Only[chain](change.Remove) {
		script.Add(c.table, "-X", c.name)
	}
	for _, c := range model.Only[chain](change.Add) {
		script.Add(c.table, "-N", c.name)
	}
	added := model.Only[rule](change.Add)
	slices.SortStableFunc(added, func(a, b rule) int { return cmp.Compare(a.position, b.position) })
	made := map[chain]bool{}
	for _, r := range added {
		if needed := (chain{r.chain.table, r.needs}); r.needs != "" && b.outlines[needed.table][needed.name] == nil && !made[needed] {
			script.Add(needed.table, "-N", needed.name)
			made[needed] = true
		}
		switch r.position {
		case first:
			script.Add(r.chain.table, "-I", r.chain.name, r.text)
		case last:
			script.Add(r.chain.table, "-A", r.chain.name, r.text)
		case beforeCatchAll:
			index, _ := b.outlines[r.chain.table].CatchAll(r.chain.name)
			script.Add(r.chain.table, "-I", r.chain.name, strconv.Itoa(b.numberAt(r.chain, index, removed)), r.text)
		case beforeHostRules:
			index := b.outlines[r.chain.table].HostRulesStart(r.chain.name)
			script.Add(r.chain.table, "-I", r.chain.name, strconv.Itoa(b.numberAt(r.chain, index, removed)), r.text)
		}
	}
	return script
}

// Each deletion searches its chain. Beyond this many, writing the chain again is quicker.
const mostDeletions = 64

// remove takes rules out of one chain.
func (b *Backend) remove(script Script, c chain, rules []rule) {
	if saved := b.saved[c.table][c.name]; saved != nil && model.Own(c.name) && len(rules) > mostDeletions {
		script.Add(c.table, "-F", c.name)
		for _, line := range surviving(c, saved.Rules, rules) {
			script.Add(c.table, "-A", c.name, line.Text)
		}
		return
	}
	for _, r := range rules {
		script.Add(c.table, "-D", c.name, r.text)
	}
}

// surviving returns the lines of a chain that deleting removed leaves. Each deletion takes its first match.
func surviving(c chain, lines []Line, removed []rule) []Line {
	selected := map[string]int{}
	for _, r := range removed {
		selected[r.Label().Key]++
	}
	return slices.DeleteFunc(slices.Clone(lines), func(line Line) bool {
		key := ruleOf(c, line).Label().Key
		selected[key]--
		return selected[key] >= 0
	})
}

// numberAt returns the number that the rule at an index has once removed are gone.
func (b *Backend) numberAt(in chain, index int, removed []rule) int {
	if index == 0 || len(removed) == 0 {
		return index + 1
	}
	return len(surviving(in, b.saved[in.table][in.name].Rules[:index], removed)) + 1
}
