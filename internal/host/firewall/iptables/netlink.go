package iptables

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
)

// The tables of iptables-nft may hold rules that nft wrote, Cleat's own among them once a ruleset was saved and loaded with nft.
// iptables-save then leaves a table out, fails, or lists a rule without the matches that it does not know, and
// iptables-restore cannot find a rule to delete. So the program only adds, and all else is done over netlink.

func (b *Backend) tableID(name string) nft.TableID {
	return nft.TableID{Family: nftables.TableFamily(b.Family), Name: name}
}

// readNFT reads Cleat's chains and those that lead to them, and so none of kube-proxy's many.
func (b *Backend) readNFT() (items []model.Item, err error) {
	ruleset, err := b.NFT.Peek()
	if err != nil {
		return nil, err
	}
	b.outlines, b.found = map[string]model.Table{}, nil
	for _, table := range usualTables {
		b.outlines[table] = ruleset.Tables[b.tableID(table)]
		known := append(hookNames[:], b.Path.Chain, b.Path.Gate)
		hasOtherJumps := table == forwardChain.table && b.outlines[table].HasOtherJumps(known, model.Own)
		for name := range b.outlines[table] {
			if model.Own(name) {
				items = append(items, chain{table, name})
			} else if !hasOtherJumps && !slices.Contains(known, name) {
				continue
			}
			for i, outline := range b.outlines[table].Rules(name) {
				if model.Own(name) || model.Own(outline.Verdict) {
					found := b.placed(outlinedRule(chain{table, name}, outline), i)
					items, b.found = append(items, found), append(b.found, found)
				}
			}
		}
	}
	return items, ruleset.Err
}

func outlinedRule(in chain, outline model.Rule) rule {
	text := fmt.Sprintf("(handle %d)", outline.Handle)
	if outline.Verdict != "" {
		text += " -j " + outline.Verdict
	}
	if strings.HasPrefix(outline.Comment, commentPrefix) {
		text += " -m comment --comment " + outline.Comment
	}
	found := ruleOf(in, Line{text})
	if found.at = nft.RuleIn(in.name, outline); outline.Native {
		found.misplaced = "translated by nft" // That loses matches, and keeps iptables from listing the table.
	}
	return found
}

// writeNFT adds before it removes, so that a rule which is replaced is never missing.
func (b *Backend) writeNFT(change model.Change) (err error) {
	if len(change.Add) > 0 {
		if err := b.restore(model.Change{Add: change.Add}); err != nil {
			return err
		}
	}
	byKey := map[string][]nft.ForeignRule{}
	for _, r := range b.found {
		byKey[r.Label().Key] = append(byKey[r.Label().Key], r.at)
	}
	rules, chains := map[string][]nft.ForeignRule{}, map[string][]string{}
	for _, r := range model.Only[rule](change.Remove) {
		if r.at.Handle != 0 {
			rules[r.chain.table] = append(rules[r.chain.table], r.at)
		} else { // It was rendered, and not read.
			rules[r.chain.table] = append(rules[r.chain.table], byKey[r.Label().Key]...)
		}
	}
	for _, c := range model.Only[chain](change.Remove) {
		chains[c.table] = append(chains[c.table], c.name)
	}
	for _, table := range usualTables {
		err = errors.Join(err, b.NFT.Delete(b.tableID(table), rules[table], chains[table]))
	}
	return err
}
