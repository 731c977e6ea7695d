package shape

import (
	"errors"
	"fmt"
	"net"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// limitedVeths makes veths that are limited in both directions, in the caller's namespace.
func limitedVeths(count int) (limits []ledger.Limit, _ error) {
	bucket := NewBucket(1e8, 1e6, 1500)
	for i := range count {
		tag := ledger.Key{ContainerID: fmt.Sprint(i)}.Tag()
		limit := ledger.Limit{Link: link.NewVeth(tag), IFB: link.NewIFB(tag), Ingress: bucket, Egress: bucket}
		attrs, err := link.Attributes(limit.Link, 1500)
		attrs.Flags = net.FlagUp
		veth := netlink.NewVeth(attrs)
		veth.PeerName = fmt.Sprint("peer", i)
		if err := errors.Join(err, link.Create(veth), Make(limit)); err != nil {
			return nil, err
		}
		limits = append(limits, limit)
	}
	return limits, nil
}

func TestRepairLeavesTheDirectionThatIsInForce(t *testing.T) {
	h := nettest.NewHost(t, "")
	var limits []ledger.Limit
	h.Must(func() (err error) { limits, err = limitedVeths(1); return err })
	ifb := "ip -o link show " + limits[0].IFB.Name
	before := h.Sh("%s", ifb)
	h.Sh("tc qdisc del dev %s root", limits[0].Link.Name)
	h.Must(func() error { return errors.Join(new(Snapshot).Repair(limits[0]), new(Snapshot).Check(limits[0])) })
	if after := h.Sh("%s", ifb); after != before {
		t.Errorf("the ifb was made again: %s became %s", before, after)
	}
}

// Allocations stand for the cost, since a busy machine does not change their number.
func TestRestoringALimitCostsTheSameBesideManyOthers(t *testing.T) {
	allocationsPerLimit := func(count int) uint64 {
		h := nettest.NewHost(t, "")
		var limits []ledger.Limit
		h.Must(func() (err error) { limits, err = limitedVeths(count); return err })
		h.Sh(`for ifb in $(ip -br link show type ifb | cut -d' ' -f1); do echo link set $ifb group 7; done | ip -batch -; ip link del group 7`)
		var before, after runtime.MemStats
		h.Must(func() (err error) {
			var damaged, repaired Snapshot
			runtime.ReadMemStats(&before)
			for _, limit := range limits {
				err = errors.Join(err, damaged.Repair(limit))
			}
			runtime.ReadMemStats(&after)
			for _, limit := range limits {
				err = errors.Join(err, repaired.Check(limit))
			}
			return err
		})
		return (after.Mallocs - before.Mallocs) / uint64(count)
	}
	if few, many := allocationsPerLimit(3), allocationsPerLimit(30); many > few*3/2 {
		t.Errorf("each of 30 limits takes %d allocations, and each of 3 takes %d", many, few)
	}
}
