package attach

import "github.com/cleatnet/cleat/internal/ledger"

// IPVlanOn returns another living attachment that has an ipvlan on one of the host's links, and its mode.
// The first will do, since Linux keeps one mode for all of them.
func (a *Attachment) IPVlanOn(master string) (_ *ledger.Record, mode string) {
	tags, _ := a.Ledger.Tags()
	for _, tag := range tags {
		record, _ := a.Ledger.Load(tag)
		if record == nil || tag == a.Tag() {
			continue
		}
		if sub := record.Sublink(); sub != nil && sub.Kind == ledger.IPVlan && sub.Master == master && !sub.InContainer && a.Sees(record) && a.Death(record, "") == "" {
			return record, sub.Mode
		}
	}
	return nil, ""
}
