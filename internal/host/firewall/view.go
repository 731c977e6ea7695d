package firewall

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/firewalld"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// View is every program's chains, for callers that deal with other programs' rules. Reading it starts no process.
type View struct {
	IPTables []IPTables
	NFT      *nft.Ruleset
	Conn     *nft.Conn
	// Firewalld says that firewalld has rules here.
	Firewalld bool

	snapshot snapshot
}

// IPTables is one back end and family.
type IPTables struct {
	Driver                   ledger.Driver
	Family                   kernel.Family
	NAT, Filter, Mangle, Raw model.Table
}

func (t IPTables) String() string { return fmt.Sprintf("%s (%s)", t.Driver, t.Family) }

// View looks at the host's firewall.
func (f *Firewall) View() (View, error) {
	s, err := f.snapshot()
	if err != nil {
		return View{}, err
	}
	view := View{NFT: s.nft, Conn: &f.conn, Firewalld: s.firewalld(), snapshot: s}
	for _, driver := range iptablesBackends {
		for _, family := range kernel.Families {
			table := func(name string) model.Table { return s.table(driver, family, name) }
			view.IPTables = append(view.IPTables, IPTables{driver, family, table("nat"), table("filter"), table("mangle"), table("raw")})
		}
	}
	return view, nil
}

// Obstacles returns the chains that end in a drop which Cleat does not open.
func (v View) Obstacles() []Obstacle {
	var service firewalld.Backend
	defer service.Close()
	return v.snapshot.obstacles(v.Firewalld && service.Running())
}

// DeleteForeign removes rules and chains from another program's nftables table.
func (f *Firewall) DeleteForeign(table nft.TableID, rules []nft.ForeignRule, chains []string) error {
	return f.conn.Delete(table, rules, chains)
}

// ForgetFlows notes another program's mappings, which are gone. FlushFlows then deletes their conntrack entries.
func (f *Firewall) ForgetFlows(ports *ledger.Ports) { f.flows.leaving(ledger.Firewall{Ports: ports}) }

// idleAdminChain reports whether the chain that Cleat makes for the
// administrator is empty, and nobody else jumps to it.
func (t IPTables) idleAdminChain() bool {
	for name := range t.Filter {
		if !model.Own(name) &&
			slices.ContainsFunc(t.Filter.Rules(name), func(rule model.Rule) bool { return rule.Verdict == model.AdminChain }) {
			return false
		}
	}
	return t.Filter[model.AdminChain] != nil && len(t.Filter.Rules(model.AdminChain)) == 0
}

// HasIdleAdminChain reports whether RemoveIdleAdminChains has anything to remove.
func (v View) HasIdleAdminChain() bool {
	return slices.ContainsFunc(v.IPTables, IPTables.idleAdminChain)
}

// RemoveIdleAdminChains removes the administrator's chain wherever it is empty and unused. Call it after Erase.
func (f *Firewall) RemoveIdleAdminChains() error {
	view, err := f.View()
	for _, location := range view.IPTables {
		if !location.idleAdminChain() {
			continue
		}
		tool, toolErr := iptables.FindTool(location.Driver, location.Family)
		if toolErr == nil {
			toolErr = tool.Restore(iptables.Script{"filter": {"-X " + model.AdminChain}})
		}
		err = errors.Join(err, toolErr)
	}
	return err
}
