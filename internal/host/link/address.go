package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	rawlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

func addressesOf(link netlink.Link) ([]netlink.Addr, error) {
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", link.Attrs().Name, err)
	}
	return addresses, nil
}

func allAddresses() ([]netlink.Addr, error) {
	return kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
}

// isKnownToHave reports whether a link has an address. It asks about that one link, whereas addressesOf makes the kernel
// walk all links. It is always false before Linux 4.20, which cannot filter the dump.
func isKnownToHave(link netlink.Link, address netip.Prefix) bool {
	request := nl.NewIfAddrmsg(int(kernel.FamilyOf(address.Addr())))
	request.Index = uint32(link.Attrs().Index)
	answers, _ := filteredDump(unix.RTM_GETADDR, request.Serialize())
	return slices.ContainsFunc(answers, func(answer rawlink.Message) bool {
		header := nl.DeserializeIfAddrmsg(answer.Data)
		addr := kernel.Attributes(answer.Data[header.Len():]).At(unix.IFA_ADDRESS)
		return header.Index == request.Index && netip.PrefixFrom(kernel.Addr(net.IP(addr)), int(header.Prefixlen)) == address
	})
}

func prefixes(addresses []netlink.Addr) (all []netip.Prefix) {
	for _, address := range addresses {
		all = append(all, kernel.Prefix(address.IPNet))
	}
	return all
}

func anyIPv6(addresses []netip.Prefix) bool {
	return slices.ContainsFunc(addresses, func(p netip.Prefix) bool { return p.Addr().Is6() })
}

func addAddress(link netlink.Link, address netip.Prefix, dad, noSubnetRoute bool) error {
	request := &netlink.Addr{IPNet: kernel.IPNet(address)}
	if address.Addr().Is6() && !dad {
		request.Flags = unix.IFA_F_NODAD
	}
	if noSubnetRoute {
		request.Flags |= unix.IFA_F_NOPREFIXROUTE
	}
	if err := netlink.AddrAdd(link, request); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add %s to %s: %w", address, link.Attrs().Name, err)
	}
	return nil
}

// AddressesByLink returns the host's addresses by the names of their links.
func AddressesByLink() (map[string][]netip.Prefix, error) {
	links, linksErr := kernel.Dump(netlink.LinkList)
	addresses, err := allAddresses()
	if err := errors.Join(linksErr, err); err != nil {
		return nil, fmt.Errorf("list links and addresses: %w", err)
	}
	names, byLink := map[int]string{}, map[string][]netip.Prefix{}
	for _, found := range links {
		names[found.Attrs().Index] = found.Attrs().Name
	}
	for _, address := range addresses {
		byLink[names[address.LinkIndex]] = append(byLink[names[address.LinkIndex]], kernel.Prefix(address.IPNet))
	}
	return byLink, nil
}

// HasAddress reports whether the named link has the address. It is false for a link of Cleat's.
func HasAddress(name string, address netip.Prefix) bool {
	found, _ := byName(name)
	if found == nil || IsOwn(found) {
		return false
	}
	have, _ := addressesOf(found)
	return slices.Contains(prefixes(have), address)
}

// RemoveAddress takes an address off a link.
func RemoveAddress(name string, address netip.Prefix) error {
	found, err := byName(name)
	if found == nil {
		return err
	}
	if err := netlink.AddrDel(found, &netlink.Addr{IPNet: kernel.IPNet(address)}); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove %s from %s: %w", address, name, err)
	}
	return nil
}

func hasAny(found netlink.Link, mac string, addresses []netip.Addr) (bool, error) {
	have, err := addressesOf(found)
	return mac != "" && strings.EqualFold(mac, macOf(found)) ||
		slices.ContainsFunc(prefixes(have), func(p netip.Prefix) bool { return slices.Contains(addresses, p.Addr()) }), err
}
