package shape

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
)

// A link has one qdisc for what it receives, which the localnet filter shares with a limit's
// redirect. The filter goes first, since a packet that comes back from the ifb skips all filters.
const localnetPriority, redirectPriority = 1, 2

// These are the kinds of qdisc that a link gets if it has none. A redirect's is the reference plugin's. The filter's has room
// for other programs' egress filters, which the other kind would silently run on what the link receives.
const localnetQdisc, redirectQdisc = "clsact", "ingress"

func ingressQdisc(on netlink.Link, kind string) netlink.Qdisc {
	attrs := netlink.QdiscAttrs{LinkIndex: on.Attrs().Index, Handle: ingressHandle, Parent: netlink.HANDLE_INGRESS}
	if kind == redirectQdisc {
		return &netlink.Ingress{QdiscAttrs: attrs}
	}
	return &netlink.Clsact{QdiscAttrs: attrs}
}

func ensureIngress(on netlink.Link, kind string) error {
	if err := netlink.QdiscAdd(ingressQdisc(on, kind)); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// ingressFilter has a parent that both kinds of qdisc take.
func ingressFilter(on netlink.Link, priority uint16) netlink.FilterAttrs {
	return netlink.FilterAttrs{LinkIndex: on.Attrs().Index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: priority, Protocol: unix.ETH_P_ALL}
}

func filtersOf(on netlink.Link, parent uint32) ([]netlink.Filter, error) {
	filters, err := kernel.Dump(func() ([]netlink.Filter, error) { return netlink.FilterList(on, parent) })
	if err != nil {
		return nil, fmt.Errorf("list the filters of %s: %w", on.Attrs().Name, err)
	}
	return filters, nil
}

func ingressFilters(on netlink.Link) ([]netlink.Filter, error) {
	return filtersOf(on, netlink.HANDLE_MIN_INGRESS)
}

// redirectTarget returns the index of the link that a filter sends packets to, or zero.
func redirectTarget(filter netlink.Filter) int {
	if redirect, ok := filter.(*netlink.U32); ok {
		return redirect.RedirIndex
	}
	return 0
}

func isRedirect(filter netlink.Filter) bool { return redirectTarget(filter) != 0 }

func addRedirect(veth netlink.Link, ifb int) error {
	return netlink.FilterAdd(&netlink.U32{
		FilterAttrs: ingressFilter(veth, redirectPriority), ClassId: netlink.MakeHandle(1, 1), Actions: []netlink.Action{netlink.NewMirredAction(ifb)},
	})
}

// removeU32 deletes all of one priority.
func removeU32(on netlink.Link, priority uint16) error {
	return unlessGone(netlink.FilterDel(&netlink.U32{FilterAttrs: ingressFilter(on, priority)}))
}

// removeRedirect takes the qdisc with it, unless other filters may need that.
func removeRedirect(veth netlink.Link, qdisc netlink.Qdisc) error {
	filters, err := ingressFilters(veth)
	if err != nil {
		return err
	} else if qdisc.Type() == redirectQdisc && !slices.ContainsFunc(filters, isLocalnetFilter) {
		return unlessGone(netlink.QdiscDel(qdisc))
	} else if !slices.ContainsFunc(filters, func(filter netlink.Filter) bool {
		// It has no target once its ifb is gone.
		return filter.Type() == "u32" && filter.Attrs().Priority == redirectPriority
	}) {
		return nil
	} else if err := removeU32(veth, redirectPriority); err != nil {
		return err
	}
	return removeIdleIngress(veth)
}

// demoteRedirect moves the redirect that an earlier release or the reference plugin has put first. No packet escapes it meanwhile.
func demoteRedirect(veth netlink.Link, filters []netlink.Filter) error {
	first := slices.DeleteFunc(slices.Clone(filters), func(filter netlink.Filter) bool { return filter.Attrs().Priority != localnetPriority })
	if len(first) != 1 || !isRedirect(first[0]) || veth.Type() != "veth" {
		return nil
	}
	if ifb, _ := netlink.LinkByIndex(redirectTarget(first[0])); ifb == nil || ifb.Type() != "ifb" {
		return nil
	} else if err := addRedirect(veth, ifb.Attrs().Index); err != nil {
		return err
	}
	return removeU32(veth, localnetPriority)
}

// removeIdleIngress deletes a qdisc of a kind that Cleat makes on such a link, if it has no filter.
func removeIdleIngress(on netlink.Link) error {
	in, inErr := ingressFilters(on)
	out, outErr := filtersOf(on, netlink.HANDLE_MIN_EGRESS)
	if err := errors.Join(inErr, outErr); err != nil || len(in)+len(out) > 0 {
		return err
	}
	// Invalid: there is none, or one of the other kind.
	err := netlink.QdiscDel(ingressQdisc(on, localnetQdisc))
	if errors.Is(err, unix.EINVAL) && on.Type() == "veth" {
		err = netlink.QdiscDel(ingressQdisc(on, redirectQdisc))
	}
	if errors.Is(err, unix.EINVAL) {
		return nil
	}
	return unlessGone(err)
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}
