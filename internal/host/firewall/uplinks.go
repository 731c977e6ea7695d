package firewall

import (
	"maps"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/firewall/uplink"
	"github.com/cleatnet/cleat/internal/ledger"
)

// skipsMarks reports whether a packet may leave mangle PREROUTING before it gets its uplink's mark. No position in that chain
// is safe, since Calico accepts all replies there and keeps its rule first.
func (s snapshot) skipsMarks(backend ledger.Driver, family kernel.Family) bool {
	mangle := s.table(backend, family, "mangle")
	return slices.ContainsFunc(mangle.Rules("PREROUTING"), func(rule model.Rule) bool {
		return rule.Verdict == model.Accept || rule.Verdict == model.Return ||
			mangle[rule.Verdict] != nil && !model.Ours(rule.Verdict)
	})
}

// foreignTables returns the tables of both firewalls, except Cleat's own.
func (s snapshot) foreignTables(family kernel.Family) []model.Table {
	tables := slices.Collect(maps.Values(s.legacy[family]))
	for id, table := range s.nft.Tables {
		otherFamily := nftables.TableFamily(kernel.Pick(family, kernel.IPv6, kernel.IPv4))
		if id != nft.Own && !id.IsPolicy() && id.Family != otherFamily {
			tables = append(tables, table)
		}
	}
	return tables
}

// overwritesMarks reports whether another program may replace the mark that Cleat gives a connection, or set its own first.
func (s snapshot) overwritesMarks(family kernel.Family) bool {
	return slices.ContainsFunc(s.foreignTables(family), model.Table.WritesConnectionMarks)
}

// arrivalMarks returns the bits that other programs' rules may give an IPv4 packet from a link before it is routed.
func (s snapshot) arrivalMarks(link string) (bits uint32) {
	for _, table := range s.foreignTables(kernel.IPv4) {
		bits |= table.ArrivalMarks(link)
	}
	return bits
}

// markedInNFT returns the iptables drivers whose packets nftables must mark, if it can.
func (s *session) markedInNFT(uplinks []model.Uplink) (drivers []ledger.Driver) {
	for _, driver := range iptablesBackends {
		for _, family := range kernel.Families {
			if len(model.UplinksOf(uplinks, family)) == 0 {
				continue
			}
			if s.snapshot.skipsMarks(driver, family) && s.canMarkInNFT() || s.snapshot.overwritesMarks(family) && s.canLabel() {
				drivers = append(drivers, driver)
				break
			}
		}
	}
	return drivers
}

func (f *Firewall) canMarkInNFT() bool { return f.passes("nft-marks", f.conn.ProbeMarks) }

func (f *Firewall) canLabel() bool { return f.passes("nft-labels", f.conn.ProbeLabels) }

// passes runs a probe of nftables, unless the cache of that name says that it has passed before.
func (f *Firewall) passes(cache string, probe func() error) (works bool) {
	if f.Ledger.LoadCache(cache, &works) && !kernel.NFTables.Disabled() {
		return true
	}
	if works = probe() == nil; works {
		f.Ledger.StoreCache(cache, true)
	}
	return works
}

// SkippedMarks returns the iptables back ends in which replies on a second uplink may miss their mark, with no nftables to
// make up for it.
func (f *Firewall) SkippedMarks(v View) []IPTables {
	return slices.DeleteFunc(slices.Clone(v.IPTables), func(location IPTables) bool {
		marks := v.snapshot.table(location.Driver, location.Family, "mangle")[model.UplinksChain] != nil
		return !marks || !v.snapshot.skipsMarks(location.Driver, location.Family) || f.canMarkInNFT()
	})
}

// OverwrittenMarks reports whether another program may overwrite an uplink's connection mark, on a kernel with no labels to
// make up for it.
func (f *Firewall) OverwrittenMarks(v View) bool {
	routing, _ := uplink.Read() // The doctor's check of routing reports the error.
	return slices.ContainsFunc(routing.Marked(),
		func(u model.Uplink) bool { return v.snapshot.overwritesMarks(u.Family) }) && !f.canLabel()
}
