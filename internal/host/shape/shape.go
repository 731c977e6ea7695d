// Package shape has Cleat's qdiscs and tc filters: the limits on a container's
// bandwidth, at the host's end of its veth, and the localnet filter.
package shape

import (
	"errors"
	"fmt"
	"math"
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

var rootHandle = netlink.MakeHandle(1, 0)

func qdiscsOf(on netlink.Link) ([]netlink.Qdisc, error) {
	qdiscs, err := kernel.Dump(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(on) })
	if err != nil {
		return nil, fmt.Errorf("list the qdiscs of %s: %w", on.Attrs().Name, err)
	}
	return qdiscs, nil
}

// occupies reports whether a qdisc is in a position that the limit needs.
func occupies(qdisc netlink.Qdisc, limit ledger.Limit) bool {
	attrs := qdisc.Attrs()
	return attrs.Parent == netlink.HANDLE_ROOT && attrs.Handle != 0 && limit.Ingress != (ledger.Bucket{}) ||
		attrs.Parent == netlink.HANDLE_INGRESS && limit.Egress != (ledger.Bucket{})
}

// CheckUnshaped returns an error if another program's qdisc is in a position that the limit needs.
func CheckUnshaped(veth netlink.Link, limit ledger.Limit) error {
	qdiscs, err := qdiscsOf(veth)
	for _, qdisc := range qdiscs {
		if occupies(qdisc, limit) && (qdisc.Attrs().Parent != netlink.HANDLE_INGRESS || !onlyFiltersLocalnet(veth)) {
			return fmt.Errorf("%s already has a %s qdisc; only one plugin may shape it", limit.Link.Name, qdisc.Type())
		}
	}
	return err
}

func onlyFiltersLocalnet(veth netlink.Link) bool {
	filters, _ := ingressFilters(veth)
	return len(filters) == 1 && isLocalnetFilter(filters[0])
}

// requireLink finds a link that must exist.
func requireLink(links *link.Finder, host ledger.HostLink) (netlink.Link, error) {
	found, err := links.Find(host)
	if found == nil && err == nil {
		err = fmt.Errorf("the host's link %s is gone", host.Name)
	}
	return found, err
}

// Make puts the limit in force.
func Make(limit ledger.Limit) error {
	veth, err := requireLink(new(link.Finder), limit.Link)
	if err != nil {
		return err
	}
	if err := addBucket(veth, limit.Ingress); err != nil || limit.Egress == (ledger.Bucket{}) {
		return err
	}
	// Incoming packets can be queued only by redirecting them through another link.
	attrs, err := link.Attributes(limit.IFB, veth.Attrs().MTU)
	if err != nil {
		return err
	}
	attrs.Flags = net.FlagUp
	ifb := &netlink.Ifb{LinkAttrs: attrs}
	if err := link.Create(ifb); err != nil {
		return err
	}
	if err := addBucket(ifb, limit.Egress); err != nil {
		return err
	}
	if err = link.EnsureQdisc(veth, redirectQdisc); err == nil {
		err = addRedirect(veth, ifb.Index)
	}
	if err != nil {
		return fmt.Errorf("redirect %s (this needs the modules sch_ingress, cls_u32 and act_mirred): %w", limit.Link.Name, err)
	}
	return nil
}

// addBucket adds a tbf qdisc, and gives its burst in bytes. vishvananda/netlink can only give the burst as a time
// in 32 bits, which overflows at 275 s of traffic, such as 35 MB at 1 Mbit/s.
func addBucket(on netlink.Link, bucket ledger.Bucket) error {
	if bucket == (ledger.Bucket{}) {
		return nil
	}
	parameters := nl.TcTbfQopt{
		Rate:  nl.TcRateSpec{Rate: uint32(min(bucket.BytesPerSecond, math.MaxUint32)), Linklayer: nl.LINKLAYER_ETHERNET},
		Limit: queueBytes(bucket),
	}
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_TBF_PARMS, parameters.Serialize())
	options.AddRtAttr(nl.TCA_TBF_RATE64, nl.Uint64Attr(bucket.BytesPerSecond))
	options.AddRtAttr(nl.TCA_TBF_BURST, nl.Uint32Attr(bucket.BurstBytes))
	request := nl.NewNetlinkRequest(unix.RTM_NEWQDISC, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK)
	request.AddData(&nl.TcMsg{Ifindex: int32(on.Attrs().Index), Handle: rootHandle, Parent: netlink.HANDLE_ROOT})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("tbf")))
	request.AddData(options)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return fmt.Errorf("limit %s (this needs the module sch_tbf): %w", on.Attrs().Name, err)
	}
	return nil
}

// Remove removes the limit's qdiscs, its redirect and its ifb.
func Remove(limit ledger.Limit) error { return remove(limit, qdiscsOf, new(link.Finder)) }

func remove(limit ledger.Limit, qdiscsOf func(netlink.Link) ([]netlink.Qdisc, error), links *link.Finder) error {
	veth, err := links.Find(limit.Link)
	errs := []error{err}
	if veth != nil {
		qdiscs, err := qdiscsOf(veth)
		errs = append(errs, err)
		for _, qdisc := range qdiscs {
			var err error
			if occupies(qdisc, limit) && qdisc.Type() == "tbf" {
				err = unlessGone(netlink.QdiscDel(qdisc))
			} else if occupies(qdisc, limit) && qdisc.Attrs().Parent == netlink.HANDLE_INGRESS {
				err = removeRedirect(veth, qdisc)
			}
			if err != nil {
				errs = append(errs, fmt.Errorf("remove the %s qdisc of %s: %w", qdisc.Type(), limit.Link.Name, err))
			}
		}
	}
	if limit.IFB.Name != "" {
		ifb, err := links.Find(limit.IFB)
		if ifb != nil {
			err = link.Delete(link.Identify(ifb))
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
