package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// displaced is the record of the addresses that forceAddress has deleted from a link, and of their routes.
var displaced = setting{name: "addresses"}

// displace deletes addresses that are in a gateway's way. Those that are not Cleat's are recorded first.
func displace(link netlink.Link, addresses []netip.Prefix, book *ledger.Ledger) error {
	name := link.Attrs().Name
	remove := func() (err error) {
		for _, address := range addresses {
			if err = RemoveAddress(name, address); err != nil {
				return err
			}
			err = book.ForgetShared(ledger.Shared{Bridge: name, Gateway: address})
		}
		return err
	}
	if IsOwn(link) {
		return remove()
	}
	lock, err := book.LockSettings()
	if err != nil {
		return err
	}
	defer lock.Release()
	have, addressesErr := addressesOf(link)
	before, routesErr := staticRoutesOf(link)
	notes, err := book.AllShared()
	if err := cmp.Or(addressesErr, routesErr, err); err != nil {
		return err
	}
	record, found := displaced.recorded(link, book)
	if !found {
		record = displaced.record(link, "", "")
	}
	theirs := false
	for _, address := range have {
		prefix := kernel.Prefix(address.IPNet)
		if slices.Contains(addresses, prefix) && !slices.Contains(notes, ledger.Shared{Bridge: name, Gateway: prefix}) {
			record.Addresses = slices.DeleteFunc(record.Addresses, func(a ledger.Address) bool { return a.Prefix == prefix })
			record.Addresses, theirs = append(record.Addresses, describeAddress(address)), true
		}
	}
	if !theirs {
		return remove()
	}
	// Which routes the kernel deletes is known only afterwards.
	earlier := record.Routes
	record.Routes = slices.Concat(earlier, before)
	if err := book.SaveSetting(record); err != nil {
		return err
	}
	removeErr := remove()
	after, err := staticRoutesOf(link)
	record.Routes = slices.Concat(earlier, slices.DeleteFunc(before, func(route ledger.Route) bool {
		return slices.ContainsFunc(slices.Concat(earlier, after), func(other ledger.Route) bool { return reflect.DeepEqual(route, other) })
	}))
	return cmp.Or(removeErr, err, book.SaveSetting(record))
}

// staticRoutesOf lists a link's routes in every table, but not those that come with an address or an advertisement.
func staticRoutesOf(link netlink.Link) (routes []ledger.Route, _ error) {
	all, err := allRoutes()
	tables := map[int]bool{}
	for _, route := range all {
		if route.LinkIndex == link.Attrs().Index && !tables[route.Table] {
			tables[route.Table] = true
			found, tableErr := routesOf(link, route.Table)
			routes, err = append(routes, found...), errors.Join(err, tableErr)
		}
	}
	return slices.DeleteFunc(routes, func(route ledger.Route) bool {
		return route.Protocol == unix.RTPROT_KERNEL || route.Protocol == unix.RTPROT_RA
	}), err
}

func describeAddress(address netlink.Addr) ledger.Address {
	described := ledger.Address{
		Prefix: kernel.Prefix(address.IPNet), Broadcast: kernel.Addr(address.Broadcast), Label: address.Label, Scope: address.Scope,
		Flags: address.Flags & (unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_MANAGETEMPADDR),
	}
	if address.Flags&unix.IFA_F_PERMANENT == 0 {
		described.Expires = time.Now().Add(time.Duration(address.ValidLft) * time.Second).UTC()
	}
	return described
}

// restoreAddresses puts back the addresses that have not expired, and then the routes whose gateways can be reached.
func restoreAddresses(link netlink.Link, record ledger.Setting) (err error) {
	for _, address := range record.Addresses {
		request := &netlink.Addr{IPNet: kernel.IPNet(address.Prefix), Label: address.Label, Flags: address.Flags, Scope: address.Scope}
		if request.Broadcast = address.Broadcast.AsSlice(); request.Broadcast == nil && address.Prefix.Addr().Is4() {
			request.Broadcast = net.IPv4zero // The library would make one up.
		}
		if !address.Expires.IsZero() {
			left := int(time.Until(address.Expires).Seconds())
			if request.ValidLft, request.PreferedLft = left, left; left <= 0 {
				continue
			}
		}
		if addErr := netlink.AddrAdd(link, request); addErr != nil && !errors.Is(addErr, unix.EEXIST) {
			err = errors.Join(err, fmt.Errorf("put %s back on %s: %w", address.Prefix, link.Attrs().Name, addErr))
		}
	}
	// The kernel refuses a route whose address has expired or whose link is down, and would on every later try.
	_ = addRoutes(link, record.Routes)
	return err
}
