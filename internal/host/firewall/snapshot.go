package firewall

import (
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// snapshot is every program's rules, as far as they can be read from the kernel without running iptables.
type snapshot struct {
	legacy map[kernel.Family]map[string]model.Table
	nft    *nft.Ruleset
	// owned marks the tables on the forward hook that the kernel lets only their makers change.
	owned map[nft.TableID]bool
	// withSets marks iptables' filter tables that have a set of Cleat's, which `iptables -X` leaves with no chain.
	withSets map[nft.TableID]bool
	tunnels  tunnels
}

var iptablesBackends = []ledger.Driver{ledger.IPTablesLegacy, ledger.IPTablesNFT}

func (s *snapshot) readLegacy(from *iptables.Legacy) (err error) {
	s.legacy = map[kernel.Family]map[string]model.Table{}
	for _, family := range kernel.Families {
		if s.legacy[family], err = from.Peek(family); err != nil {
			return err
		}
	}
	return nil
}

func (f *Firewall) snapshot() (s snapshot, err error) {
	if err := s.readLegacy(&f.legacy); err != nil {
		return s, err
	}
	if s.nft, err = f.conn.Peek(); err != nil {
		return s, err
	}
	s.tunnels = newTunnels(f.Ledger)
	s.owned, s.withSets = map[nft.TableID]bool{}, map[nft.TableID]bool{}
	for id := range s.nft.Forward {
		if s.owned[id], err = f.conn.Owned(id); err != nil {
			return s, err
		}
	}
	if !s.nft.Available {
		return s, nil
	}
	for _, family := range kernel.Families {
		id := nft.TableID{Family: nftables.TableFamily(family), Name: "filter"}
		if s.withSets[id], err = f.conn.HasOpeningSet(id); err != nil {
			return s, err
		} else if s.withSets[id] && s.nft.Tables[id] == nil {
			s.nft.Tables[id] = model.Table{}
		}
	}
	return s, nil
}

// table returns a table of iptables. It is empty if it does not exist.
func (s snapshot) table(backend ledger.Driver, family kernel.Family, name string) model.Table {
	if backend == ledger.IPTablesLegacy {
		return s.legacy[family][name]
	}
	return s.nft.Tables[nft.TableID{Family: nftables.TableFamily(family), Name: name}]
}

// has reports whether a table of iptables has a chain whose name passes the test.
func (s snapshot) has(backend ledger.Driver, family kernel.Family, test func(chain string) bool) bool {
	for _, table := range []string{"filter", "nat", "mangle", "raw"} {
		for name := range s.table(backend, family, table) {
			if test(name) {
				return true
			}
		}
	}
	return false
}

// hasChain looks for any of the chains in both families.
func (s snapshot) hasChain(backend ledger.Driver, names ...string) bool {
	return slices.ContainsFunc(kernel.Families, func(family kernel.Family) bool {
		return s.has(backend, family, func(chain string) bool { return slices.Contains(names, chain) })
	})
}

// blocks reports whether forwarded traffic must be let through this back end. Once it accepts containers whose NAT is in
// another back end it stays in use, since a DROP may come back.
func (s snapshot) blocks(backend ledger.Driver, family kernel.Family, adminChain string) bool {
	filter := s.table(backend, family, "filter")
	_, drops := filter.CatchAll("FORWARD")
	adminChains := []string{model.AdminChain, adminChain}
	for _, rule := range filter.Rules(model.DenyChain) {
		adminChains = append(adminChains, rule.Verdict)
	}
	// A table that is kept with nft gets an opening instead.
	return (drops || filter[model.OtherBackendChain] != nil) && !filter.Native() ||
		slices.ContainsFunc(adminChains, func(name string) bool { return !model.Ours(name) && len(filter.Rules(name)) > 0 })
}

// hostDenies reports whether the host's own rules in a chain of the table filter can drop anything, and iptables can add to it.
func (s snapshot) hostDenies(backend ledger.Driver, family kernel.Family, chain string) bool {
	filter := s.table(backend, family, "filter")
	return filter.HostDenies(chain) && !filter.Native()
}

// kubeProxyInNFT reports whether kube-proxy has a table of its own, in either family.
func (s snapshot) kubeProxyInNFT() bool {
	return slices.ContainsFunc(kernel.Families, func(family kernel.Family) bool {
		return s.nft.Tables[nft.TableID{Family: nftables.TableFamily(family), Name: "kube-proxy"}] != nil
	})
}

// native reports whether a FORWARD that matters to forwarded traffic, or that iptables cannot write to, is kept with nft.
func (s snapshot) native(backend ledger.Driver, family kernel.Family) bool {
	filter := s.table(backend, family, "filter")
	return filter["FORWARD"] != nil && (filter["FORWARD"].Priority != 0 || needsOpening(filter, "FORWARD") && filter.Native())
}

// needsOpening reports whether a chain drops, or already has Cleat's accept. Such a chain keeps the accept, since its drop
// may come back.
func needsOpening(table model.Table, chain string) bool {
	_, drops := table.CatchAll(chain)
	return drops || slices.ContainsFunc(table.Rules(chain), func(rule model.Rule) bool { return model.Opens(rule.Verdict) })
}

// firewalldChain is in the filter table when firewalld uses iptables.
const firewalldChain = "FORWARD_direct"

// requireMarkChain refuses a part whose externalSetMarkChain would mark nothing.
func (s snapshot) requireMarkChain(part ledger.Firewall) error {
	if part.Ports == nil || part.Ports.MarkChain == "" || part.Ports.SNAT == "" {
		return nil
	}
	for _, target := range part.Ports.Targets {
		if family := kernel.FamilyOf(target.Address.Addr()); s.table(part.Driver, family, "nat")[part.Ports.MarkChain] == nil {
			return cni.InvalidConfig.Errorf("externalSetMarkChain: the %s nat table of %s has no chain %s; "+
				"start the program that makes it, or leave the key out", family, part.Driver, part.Ports.MarkChain)
		}
	}
	return nil
}

var firewalldTable = nft.TableID{Family: nftables.TableFamilyINet, Name: "firewalld"}

// firewalldReloadTable drops new connections for as long as firewalld reloads, and is then deleted.
var firewalldReloadTable = nft.TableID{Family: nftables.TableFamilyINet, Name: "firewalld_policy_drop"}

// firewalld reports whether firewalld has rules here. A firewalld that answers on D-Bus but has no rules blocks nothing: it
// serves another namespace, or was flushed and fails every change until its reload.
func (s snapshot) firewalld() bool {
	return s.nft.Tables[firewalldTable] != nil ||
		slices.ContainsFunc(iptablesBackends, func(backend ledger.Driver) bool { return s.hasChain(backend, firewalldChain) })
}

// opening is another program's nftables table in which Cleat must accept forwarded traffic, or has done so before.
type opening struct {
	table nft.TableID
	// chains are those on the forward hook that need an accept.
	chains []string
}

// openings returns all such tables, in a fixed order.
func (s snapshot) openings() (all []opening) {
	for id, table := range s.nft.Tables {
		if id == nft.Own || id.IsPolicy() || id == firewalldTable || id == firewalldReloadTable || s.owned[id] {
			continue
		}
		found := opening{table: id}
		for _, name := range s.nft.Forward[id] {
			if needsOpening(table, name) && !s.ofIPTables(id, name) && !s.staysClosed(id, name) {
				found.chains = append(found.chains, name)
			}
		}
		used := len(found.chains) > 0 || s.withSets[id]
		for name := range table {
			used = used || model.Opens(name)
		}
		if slices.Sort(found.chains); used {
			all = append(all, found)
		}
	}
	slices.SortFunc(all, func(a, b opening) int { return strings.Compare(a.table.String(), b.table.String()) })
	return all
}

// ofIPTables reports whether a chain on the forward hook is kept with iptables, which must be able to list what Cleat adds.
func (s snapshot) ofIPTables(id nft.TableID, chain string) bool {
	return isFilterForward(id, chain) && !s.nft.Tables[id].Native()
}

// isFilterForward reports whether a chain is the one that the reference plugin opens too.
func isFilterForward(id nft.TableID, chain string) bool {
	return id.Family != nftables.TableFamilyINet && id.Name == "filter" && chain == "FORWARD"
}
