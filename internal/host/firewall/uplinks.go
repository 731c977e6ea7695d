package firewall

import (
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// skipsMarks reports whether a packet may leave mangle PREROUTING before it gets its uplink's mark.
// No place in that chain is safe, since Calico accepts all replies there and keeps its rule first.
func (s survey) skipsMarks(backend ledger.Driver, family kernel.Family) bool {
	mangle := s.table(backend, family, "mangle")
	return slices.ContainsFunc(mangle.Rules("PREROUTING"), func(rule model.Rule) bool {
		return rule.Verdict == model.Accept || rule.Verdict == model.Return || mangle[rule.Verdict] != nil && !model.Ours(rule.Verdict)
	})
}

// markedInNFT returns the iptables drivers whose packets nftables must mark, if it can.
func (s *session) markedInNFT(uplinks []model.Uplink) (drivers []ledger.Driver) {
	for _, backend := range iptablesBackends {
		if slices.ContainsFunc(uplinks, func(u model.Uplink) bool { return s.survey.skipsMarks(backend, u.Family) }) && s.canMarkInNFT() {
			drivers = append(drivers, backend)
		}
	}
	return drivers
}

// canMarkInNFT is like probeNFT.
func (f *Firewall) canMarkInNFT() (works bool) {
	const memo = "nft-marks"
	if f.Ledger.LoadCache(memo, &works) && !kernel.NFTables.Disabled() {
		return true
	}
	if works = f.conn.ProbeMarks() == nil; works {
		f.Ledger.StoreCache(memo, true)
	}
	return works
}

// SkippedMarks returns the places where replies on a second uplink may miss their mark, with no nftables to make up for it.
func (f *Firewall) SkippedMarks(v View) []IPTables {
	return slices.DeleteFunc(slices.Clone(v.IPTables), func(place IPTables) bool {
		marks := v.survey.table(place.Driver, place.Family, "mangle")[model.UplinksChain] != nil
		return !marks || !v.survey.skipsMarks(place.Driver, place.Family) || f.canMarkInNFT()
	})
}
