package shape

import (
	"errors"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/host/link"
)

// A link has one qdisc for incoming packets, which the localnet filter shares with a rate limit's redirect. The localnet
// filter must come first, since a packet that returns from the ifb skips all filters.
const localnetPriority, redirectPriority = 1, 2

// redirectQdisc is the kind of qdisc that a redirect gets if the link has none yet. It is the kind that
// the reference plugin uses.
const redirectQdisc = link.Ingress

// ingressFilter returns the attributes of a filter for incoming packets. Its parent works with both
// clsact and ingress qdiscs.
func ingressFilter(on netlink.Link, priority uint16) netlink.FilterAttrs {
	return netlink.FilterAttrs{
		LinkIndex: on.Attrs().Index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: priority, Protocol: unix.ETH_P_ALL,
	}
}

func ingressFilters(on netlink.Link) ([]netlink.Filter, error) {
	return link.Filters(on, netlink.HANDLE_MIN_INGRESS)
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
		FilterAttrs: ingressFilter(veth, redirectPriority), ClassId: netlink.MakeHandle(1, 1),
		Actions: []netlink.Action{netlink.NewMirredAction(ifb)},
	})
}

// removeU32 deletes all u32 filters of one priority.
func removeU32(on netlink.Link, priority uint16) error {
	return unlessGone(netlink.FilterDel(&netlink.U32{FilterAttrs: ingressFilter(on, priority)}))
}

// removeRedirect removes the redirect to the ifb, and also the qdisc unless other filters may need it.
func removeRedirect(veth netlink.Link, qdisc netlink.Qdisc) error {
	filters, err := ingressFilters(veth)
	if err != nil {
		return err
	} else if qdisc.Type() == redirectQdisc && !slices.ContainsFunc(filters, isLocalnetFilter) {
		return unlessGone(netlink.QdiscDel(qdisc))
	} else if !slices.ContainsFunc(filters, func(filter netlink.Filter) bool {
		// isRedirect will not do here, since a redirect has no target once its ifb is gone.
		return filter.Type() == "u32" && filter.Attrs().Priority == redirectPriority
	}) {
		return nil
	} else if err := removeU32(veth, redirectPriority); err != nil {
		return err
	}
	return removeIdleIngress(veth)
}

// demoteRedirect moves a redirect from the first priority, where an earlier release or the reference plugin put it, to
// its own. It adds before it deletes, so that no packet escapes the limit.
func demoteRedirect(veth netlink.Link, filters []netlink.Filter) error {
	first := slices.DeleteFunc(slices.Clone(filters), func(filter netlink.Filter) bool {
		return filter.Attrs().Priority != localnetPriority
	})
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
	if on.Type() == "veth" {
		return link.RemoveIdleQdisc(on, link.Clsact, redirectQdisc)
	}
	return link.RemoveIdleQdisc(on, link.Clsact)
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// HasForeignIngress reports whether another program has a tc filter or an eBPF program on a link's ingress, where it could mark packets.
func HasForeignIngress(name string) bool {
	on, _ := link.Named(name)
	if on == nil {
		return false
	}
	var foreign bool
	tcxErr := eachTCX(on, func(name string, _ int) error {
		foreign = foreign || !isLocalnetProgram(name)
		return nil
	})
	filters, err := ingressFilters(on)
	return foreign || errors.Join(err, tcxErr) != nil || slices.ContainsFunc(filters, func(filter netlink.Filter) bool { return !isLocalnetFilter(filter) })
}
