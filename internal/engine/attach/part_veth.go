package attach

import (
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// FreeLinkName reports whether no link has a name, after reaping the holder if that is dead.
func (a *Attachment) FreeLinkName(name string) bool {
	if link.Exists(name) {
		records, _ := a.Ledger.Records()
		for _, record := range records {
			if record.Veth() != nil && record.Veth().Host.Name == name {
				a.outside(func() { a.reapHolders([]ledger.Tag{record.Tag()}, endTime) })
			}
		}
	}
	return !link.Exists(name)
}

// steerOthers follows the ADD that is the first to meet a VPN's rule. With no agent, older attachments have no routes yet.
func (a *Attachment) steerOthers() {
	entries, _ := a.Ledger.All()
	for _, entry := range entries {
		if entry.Tag == a.Tag() || entry.Record == nil || entry.Record.Veth() == nil || !a.Sees(entry.Record) {
			continue
		}
		// The lock keeps a route from following its DEL. A call that is in flight sees to its own.
		lock, err := a.Ledger.Lock(entry.Tag, ledger.Try)
		if err != nil {
			continue
		}
		if record, _ := a.Ledger.Load(entry.Tag); record != nil && record.Veth() != nil && reclaim.HasLink(record) {
			if _, err := link.Steer(*record.Veth(), entry.Tag, a.Ledger); err != nil {
				a.Report(ledger.Warned, record, err.Error())
			}
		}
		lock.Release()
	}
}
