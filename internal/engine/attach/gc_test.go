package attach

import (
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestKeepListOmits(t *testing.T) {
	key := func(id, ifName string) ledger.Key { return ledger.Key{Network: "web", ContainerID: id, IfName: ifName} }
	asOf := time.Now().Add(-time.Second)
	list := &KeepList{Owners: []ipam.Owner{{ContainerID: "listed", IfName: "eth0"}}, Containers: []string{"whole"}, AsOf: asOf}
	before, after := ledger.Now().Add(-2*time.Second), ledger.Now()
	for name, c := range map[string]struct {
		record ledger.Record
		want   bool
	}{
		"listed":                              {ledger.Record{Key: key("listed", "eth0"), Began: before}, false},
		"another interface of a listed one":   {ledger.Record{Key: key("listed", "eth1"), Began: before}, true},
		"any interface of a listed container": {ledger.Record{Key: key("whole", "eth7"), Began: before}, false},
		"a member of a listed one":            {ledger.Record{Key: key("listed", "net1"), Parent: new(key("listed", "eth0")), Began: before}, false},
		"omitted":                             {ledger.Record{Key: key("other", "eth0"), Began: before}, true},
		"added after the list":                {ledger.Record{Key: key("other", "eth0"), Began: after}, false},
		"added after it, by the date alone":   {ledger.Record{Key: key("other", "eth0"), Created: time.Now()}, false},
		"added before the clock stepped back": {ledger.Record{Key: key("other", "eth0"), Began: before, Created: asOf.Add(time.Hour)}, true},
		"added late in an earlier boot":       {ledger.Record{Key: key("other", "eth0"), Began: after.Add(time.Hour)}, true},
	} {
		if got := list.omitsRecord(&c.record) != ""; got != c.want {
			t.Errorf("%s: got %t, want %t", name, got, c.want)
		}
		if reason := (*KeepList)(nil).omitsRecord(&c.record); reason != "" {
			t.Errorf("%s: with no list, got %q", name, reason)
		}
	}
}

// The GC of one network removes the dead of that network's store, and those that bear Cleat's tag.
func TestImportOfGCSelects(t *testing.T) {
	options := (*KeepList)(nil).importOptions("web", ledger.Store{Dir: "/leases/web"})
	leased := func(network, dir string, state reclaim.State) reclaim.Attachment {
		return reclaim.Attachment{Key: ledger.Key{Network: network}, Leases: []ipam.Lease{{Dir: dir}}, State: state}
	}
	for name, c := range map[string]struct {
		attachment reclaim.Attachment
		want       bool
	}{
		"dead":                 {leased("web", "/leases/web", reclaim.Dead), true},
		"alive":                {leased("web", "/leases/web", reclaim.Alive), false},
		"unknown":              {leased("web", "/leases/web", reclaim.Unknown), false},
		"on another network":   {leased("db", "/leases/db", reclaim.Dead), false},
		"in another store":     {leased("web", "/elsewhere/web", reclaim.Dead), false},
		"tagged and dead":      {reclaim.Attachment{Tagged: new(firewall.Tagged), State: reclaim.Dead}, true},
		"tagged and alive":     {reclaim.Attachment{Tagged: new(firewall.Tagged), State: reclaim.Alive}, false},
		"nothing but a record": {reclaim.Attachment{Record: new(ledger.Record), State: reclaim.Dead}, false},
	} {
		if got := len(options.dead(&reclaim.Snapshot{Attachments: []*reclaim.Attachment{&c.attachment}})) == 1; got != c.want {
			t.Errorf("%s: got %t, want %t", name, got, c.want)
		}
	}
}
