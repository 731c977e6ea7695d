package shape

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"

	"cmp"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Snapshot is the state of the host's qdiscs, against which any number of limits can be checked. It is read once, at the
// first check, since the kernel lists the qdiscs of all links even when asked about one.
type Snapshot struct {
	byLink map[int][]netlink.Qdisc
	links  link.Finder
}

func (s *Snapshot) qdiscsOf(on netlink.Link) ([]netlink.Qdisc, error) {
	if s.byLink == nil {
		qdiscs, err := kernel.Dump(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
		if err != nil {
			return nil, fmt.Errorf("list qdiscs: %w", err)
		}
		s.byLink = map[int][]netlink.Qdisc{}
		for _, qdisc := range qdiscs {
			s.byLink[qdisc.Attrs().LinkIndex] = append(s.byLink[qdisc.Attrs().LinkIndex], qdisc)
		}
	}
	return s.byLink[on.Attrs().Index], nil
}

// Repair makes each direction of a limit again, unless it is in force. Leaving the other direction alone
// keeps its packets limited, and saves deleting and making an ifb, which costs more with each link on the host.
func (s *Snapshot) Repair(limit ledger.Limit) error {
	if s.missesIngress(limit) {
		s.byLink = nil
	}
	return cmp.Or(
		s.repairDirection(ledger.Limit{Link: limit.Link, Ingress: limit.Ingress}),
		s.repairDirection(ledger.Limit{Link: limit.Link, IFB: limit.IFB, Egress: limit.Egress}))
}

func (s *Snapshot) repairDirection(limit ledger.Limit) error {
	if s.Check(limit) == nil || errors.Join(remove(limit, s.qdiscsOf, &s.links), Make(limit)) == nil {
		return nil
	}
	// Another call may have changed its qdiscs since the snapshot.
	return errors.Join(Remove(limit), Make(limit))
}

// missesIngress reports whether the link has gained ingress filters since the snapshot. Repair must know of such a
// redirect, or it would leave one that leads to a deleted ifb.
func (s *Snapshot) missesIngress(limit ledger.Limit) bool {
	veth, err := requireLink(&s.links, limit.Link)
	isIngress := func(qdisc netlink.Qdisc) bool { return qdisc.Attrs().Parent == netlink.HANDLE_INGRESS }
	if err != nil || slices.ContainsFunc(s.byLink[veth.Attrs().Index], isIngress) {
		return false
	}
	filters, err := ingressFilters(veth)
	return err != nil || len(filters) > 0
}

// Check reports how the kernel differs from the limit.
func (s *Snapshot) Check(limit ledger.Limit) error {
	err := errors.Join(s.checkBucket(limit.Link, limit.Ingress), s.checkBucket(limit.IFB, limit.Egress))
	if err != nil || limit.Egress == (ledger.Bucket{}) {
		return err
	}
	veth, err := requireLink(&s.links, limit.Link)
	if err != nil {
		return err
	}
	filters, err := ingressFilters(veth)
	if err == nil && !slices.ContainsFunc(filters, isRedirect) {
		err = fmt.Errorf("%s no longer sends its traffic through %s", limit.Link.Name, limit.IFB.Name)
	}
	return err
}

func (s *Snapshot) checkBucket(host ledger.HostLink, bucket ledger.Bucket) error {
	if bucket == (ledger.Bucket{}) {
		return nil
	}
	on, err := requireLink(&s.links, host)
	if err != nil {
		return err
	}
	if on.Attrs().Flags&net.FlagUp == 0 {
		return fmt.Errorf("link %s is down", host.Name)
	}
	qdiscs, err := s.qdiscsOf(on)
	if err == nil && !slices.ContainsFunc(qdiscs, func(qdisc netlink.Qdisc) bool {
		tbf, ok := qdisc.(*netlink.Tbf)
		return ok && tbf.Rate == bucket.BytesPerSecond && tbf.Limit == queueBytes(bucket)
	}) {
		err = fmt.Errorf("%s is not limited to %d bit/s", host.Name, 8*bucket.BytesPerSecond)
	}
	return err
}
