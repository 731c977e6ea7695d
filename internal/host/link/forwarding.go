package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The values of accept_ra.
const (
	ignoreRA                 = "0"
	acceptRAUnlessForwarding = "1"
	acceptRAAlways           = "2"
)

// Forward prepares the host to route packets to a container with these addresses.
func Forward(addresses []netip.Prefix, book *ledger.Ledger) error {
	return forward(addresses, new(RouteCache), book)
}

func forward(addresses []netip.Prefix, routes *RouteCache, book *ledger.Ledger) (err error) {
	for _, address := range addresses {
		if err = errors.Join(err, EnableForwarding(kernel.FamilyOf(address.Addr()), book)); address.Addr().Is6() {
			err = errors.Join(err, enableProxyNDP(address.Addr(), routes.bridgeToward(address.Addr()), book))
		}
	}
	return err
}

func forwards(family kernel.Family) bool {
	value, err := kernel.Forwarding(family).Get()
	return err == nil && value != "0"
}

// EnableForwarding turns on forwarding for a family.
func EnableForwarding(family kernel.Family, book *ledger.Ledger) error {
	// Writing it when it is on already would reset it on every link.
	if forwards(family) {
		return nil
	}
	// While a writer of ip_forward waits for the kernel's RTNL lock, the value flips between 0 and 1. Two concurrent
	// writers can each mistake the other's 1 for the old value. The sysctl then reads 1, but no link forwards.
	lock, err := book.LockSettings()
	if err != nil {
		return err
	}
	defer lock.Release()
	if forwards(family) {
		return nil
	}
	if family == kernel.IPv6 {
		if err := keepAdvertisements(book); err != nil {
			return fmt.Errorf("keep the host's advertised routes before turning on IPv6 forwarding: %w", err)
		}
	}
	book.NoteShared(ledger.Shared{Sysctl: kernel.Forwarding(family)})
	return kernel.Forwarding(family).Set("1")
}

// keepAdvertisements sets accept_ra=2 on each link that accepts router advertisements, so that it still does once
// forwarding is on. Turning forwarding on immediately deletes the advertised routes of all other links. A link with no
// such route is changed too, as its router may be down for the moment.
func keepAdvertisements(book *ledger.Ledger) error {
	if err := book.PruneSettings(); err != nil {
		return err
	}
	advertised, err := kernel.Dump(func() ([]netlink.Route, error) {
		filter := &netlink.Route{Table: unix.RT_TABLE_UNSPEC, Protocol: unix.RTPROT_RA}
		return netlink.RouteListFiltered(netlink.FAMILY_V6, filter, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return fmt.Errorf("list routes: %w", err)
	}
	links, err := All()
	if err != nil {
		return err
	}
	bridges := map[int]bool{}
	for _, found := range links {
		bridges[found.Attrs().Index] = found.Type() == "bridge"
	}
	links = slices.DeleteFunc(links, func(found netlink.Link) bool {
		attrs := found.Attrs()
		return hasMark(found) || attrs.Flags&net.FlagLoopback != 0 || bridges[attrs.MasterIndex] || !listensAsHost(found)
	})
	// An uplink such as a VLAN, a bond or a modem is created again each time that it comes up, so the default for new
	// links must change too. But a host that does not depend on advertisements is safer if its new links ignore them.
	if listensAsHost(newLinks) && slices.ContainsFunc(advertised, func(route netlink.Route) bool {
		return slices.ContainsFunc(links, func(found netlink.Link) bool { return found.Attrs().Index == route.LinkIndex })
	}) {
		links = append(links, newLinks)
	}
	for _, found := range links {
		err = errors.Join(err, acceptRA.change(found, acceptRAAlways, book), revertIfOwn(found, book))
	}
	return err
}

// listensAsHost reports whether a link accepts router advertisements, and would not with forwarding on.
func listensAsHost(link netlink.Link) bool {
	accept, _ := acceptRA.get(link)
	forwarding, _ := ipv6Setting("forwarding").get(link)
	return accept == acceptRAUnlessForwarding && forwarding == "0"
}

// revertIfOwn undoes the change to accept_ra if the link turns out to be Cleat's, because a concurrent call had
// just made it and has marked it since. That call turns accept_ra off after marking, so whichever of the two
// writes last turns it off.
func revertIfOwn(link netlink.Link, book *ledger.Ledger) error {
	if now, _ := byName(link.Attrs().Name); now != nil && IsOwn(now) {
		return errors.Join(acceptRA.change(now, ignoreRA, book), book.ForgetSetting(acceptRA.record(link, "", "")))
	}
	return nil
}
