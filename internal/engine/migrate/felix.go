package migrate

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/ipset"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// felixCommentPrefix begins the comment of each rule that Felix has put in a built-in chain.
const felixCommentPrefix = "cali:"

var (
	felixSetPrefixes = []string{"cali40", "cali60", "cali4t", "cali6t"}
	felixTables      = []nft.TableID{
		felixTable(kernel.IPv4), felixTable(kernel.IPv6), {Family: nftables.TableFamilyARP, Name: "calico-arp"},
	}
)

func felixTable(family kernel.Family) nft.TableID {
	return nft.TableID{Family: nftables.TableFamily(family), Name: "calico"}
}

func isFelixChain(name string) bool { return strings.HasPrefix(name, model.FelixPrefix) }

func felixChains[Chain any](table map[string]Chain) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(table)), func(name string) bool { return !isFelixChain(name) })
}

// namedTable is a table of iptables.
type namedTable struct {
	name string
	model.Table
}

// tablesWithFelix returns the tables that have chains of Felix's, in the order in which they can be cleared. The table filter
// is first, since it would drop what the rules in raw and mangle no longer mark as allowed.
func tablesWithFelix(place firewall.IPTables) []namedTable {
	all := []namedTable{{"filter", place.Filter}, {"mangle", place.Mangle}, {"raw", place.Raw}, {"nat", place.NAT}}
	return slices.DeleteFunc(all, func(table namedTable) bool {
		for name := range table.Table {
			if isFelixChain(name) {
				return false
			}
		}
		return true
	})
}

// HasFelixRules reports whether Calico's Felix has rules here.
func HasFelixRules(view firewall.View) bool {
	return slices.ContainsFunc(view.IPTables, func(place firewall.IPTables) bool { return len(tablesWithFelix(place)) > 0 }) ||
		slices.ContainsFunc(felixTables, func(id nft.TableID) bool { return view.NFT.Tables[id] != nil })
}

// CheckFelixRemovable fails if RemoveFelixRules would lack the programs of iptables-legacy. Felix brings its own.
func CheckFelixRemovable() error {
	for _, family := range kernel.Families {
		tables, err := new(iptables.Legacy).Peek(family)
		if err != nil {
			return fmt.Errorf("look for Felix's rules: %w", err)
		}
		for _, table := range tables {
			if len(felixChains(table)) == 0 {
				continue
			} else if _, err := iptables.FindTool(ledger.IPTablesLegacy, family); err != nil {
				return fmt.Errorf("removing Felix's rules from iptables-legacy needs the host's own programs: %w", err)
			}
		}
	}
	return nil
}

// RemoveFelixRules removes the rules and IP sets that outlive Felix, and says where they were.
func RemoveFelixRules(view firewall.View) (places []string, err error) {
	note := func(place string, placeErr error) {
		if placeErr == nil {
			places = append(places, place)
		} else {
			err = errors.Join(err, fmt.Errorf("remove Felix's rules from %s: %w", place, placeErr))
		}
	}
	for _, id := range felixTables {
		if view.NFT.Tables[id] != nil {
			note("nftables table "+id.String(), view.Conn.DeleteTable(id))
		}
	}
	for _, place := range view.IPTables {
		switch {
		case len(tablesWithFelix(place)) == 0:
		case place.Driver == ledger.IPTablesLegacy:
			note(place.String(), removeFelixFromLegacy(place))
		default:
			note(place.String(), removeFelixFromNFT(view.Conn, place))
		}
	}
	if err != nil {
		return places, err
	}
	return places, removeFelixSets()
}

// removeFelixSets tries for a second, since nftables lets go of a set some time after its rule was deleted. A set that is
// in use beyond that is matched by a rule of the administrator's, and stays.
func removeFelixSets() error {
	for try := range 10 {
		sets, err := ipset.Named(felixSetPrefixes...)
		if len(sets) > 0 && try > 0 {
			time.Sleep(100 * time.Millisecond)
		}
		for _, name := range sets {
			err = errors.Join(err, ipset.Destroy(name))
		}
		if err != nil || len(sets) == 0 {
			return err
		}
	}
	return nil
}

// removeFelixFromNFT runs no iptables. Felix brings its own, so the host may have none, or one that spells rules differently.
func removeFelixFromNFT(conn *nft.Conn, place firewall.IPTables) error {
	for _, table := range tablesWithFelix(place) {
		id := nft.TableID{Family: nftables.TableFamily(place.Family), Name: table.name}
		rules, err := conn.Rules(id)
		if err != nil {
			return err
		}
		rules = slices.DeleteFunc(rules, func(rule nft.ForeignRule) bool {
			return isFelixChain(rule.Chain) || !strings.HasPrefix(rule.Comment, felixCommentPrefix)
		})
		if err := conn.Delete(id, rules, felixChains(table.Table)); err != nil {
			return err
		}
	}
	return nil
}

func removeFelixFromLegacy(place firewall.IPTables) error {
	tool, err := iptables.FindTool(place.Driver, place.Family)
	if err != nil {
		return err
	}
	saved, err := tool.Save()
	if err != nil {
		return err
	}
	for _, table := range tablesWithFelix(place) {
		script := iptables.Script{}
		for name, chain := range saved[table.name] {
			for _, line := range chain.Rules {
				if !isFelixChain(name) && (isFelixChain(line.Target()) || strings.HasPrefix(line.Option("--comment"), felixCommentPrefix)) {
					script.Add(table.name, "-D", name, line.Text)
				}
			}
		}
		// The chains jump to each other, so all are emptied before any is deleted.
		for _, command := range []string{"-F", "-X"} {
			for _, name := range felixChains(saved[table.name]) {
				script.Add(table.name, command, name)
			}
		}
		if err := tool.Restore(script); err != nil {
			return err
		}
	}
	return nil
}

// FelixServes reports whether Felix's rules for policy and for masquerade are in force in a family. Felix writes none
// until it has read the whole cluster, and drops the traffic of any pod that it has yet to learn of.
func FelixServes(view firewall.View, family kernel.Family) bool {
	leadsTo := func(table model.Table, hook, chain string) bool {
		return slices.ContainsFunc(table.Rules(hook), func(rule model.Rule) bool { return rule.Verdict == chain })
	}
	own := view.NFT.Tables[felixTable(family)]
	return leadsTo(own, "filter-FORWARD", "filter-cali-FORWARD") && leadsTo(own, "nat-POSTROUTING", "nat-cali-POSTROUTING") ||
		slices.ContainsFunc(view.IPTables, func(place firewall.IPTables) bool {
			return place.Family == family &&
				leadsTo(place.Filter, "FORWARD", "cali-FORWARD") && leadsTo(place.NAT, "POSTROUTING", "cali-POSTROUTING")
		})
}
