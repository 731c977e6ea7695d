package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	rawlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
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

// surelyHas asks about one link, where addressesOf has the kernel walk them all. Linux before 4.20 cannot say.
func surelyHas(link netlink.Link, address netip.Prefix) bool {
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

const patience = 10 * time.Second

// await polls for what the kernel finishes in the background, mostly at once.
func await(what string, patience time.Duration, done func() (bool, error)) error {
	deadline := time.Now().Add(patience)
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		} else if time.Now().After(deadline) {
			return cni.TryAgainLater.Errorf("%s within %v", what, patience)
		}
		time.Sleep(pause)
	}
}

// awaitCarrier returns the link once it passes packets.
func awaitCarrier(name string, patience time.Duration) (link netlink.Link, err error) {
	err = await(name+" did not come up", patience, func() (bool, error) {
		if link, err = need(name); err != nil {
			return false, err
		}
		return link.Attrs().RawFlags&unix.IFF_RUNNING != 0, nil
	})
	return link, err
}

// awaitIPv6 returns once the link's IPv6 addresses can be used.
func awaitIPv6(link netlink.Link) error {
	return await("the IPv6 addresses of "+link.Attrs().Name+" did not become usable", patience, func() (bool, error) {
		addresses, err := addressesOf(link)
		usable := true
		for _, address := range addresses {
			if address.Flags&unix.IFA_F_DADFAILED != 0 && address.IP.IsGlobalUnicast() {
				return false, fmt.Errorf("another machine on the link of %s already has the address %s", link.Attrs().Name, address.IP)
			}
			usable = usable && address.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) != unix.IFA_F_TENTATIVE
		}
		return usable, err
	})
}

// CheckInterface reports how a container's interface differs from the result of
// its ADD. A route counts in any table, where a later plugin may have moved it. No kind means any.
func CheckInterface(ns *kernel.Namespace, want cni.Interface, kind string, up bool, addresses []netip.Prefix, routes []cni.Route) error {
	return ns.Do(func() error {
		link, err := need(want.Name)
		if err != nil {
			return fmt.Errorf("in the container: %w", err)
		}
		var faults []error
		if kind != "" && link.Type() != kind {
			faults = append(faults, fmt.Errorf("%s is a %s, not a %s", want.Name, link.Type(), kind))
		} else if up && link.Attrs().Flags&net.FlagUp == 0 {
			faults = append(faults, fmt.Errorf("%s is down", want.Name))
		}
		if mac, _ := net.ParseMAC(want.MAC); mac != nil && !slices.Equal(mac, link.Attrs().HardwareAddr) {
			faults = append(faults, fmt.Errorf("%s has the MAC address %s, not %s", want.Name, link.Attrs().HardwareAddr, mac))
		}
		have, err := addressesOf(link)
		faults = append(faults, err)
		for _, address := range addresses {
			if !slices.Contains(prefixes(have), address) {
				faults = append(faults, fmt.Errorf("%s lacks the address %s", want.Name, address))
			}
		}
		installed, err := allRoutes()
		faults = append(faults, err)
		for _, route := range routes {
			if !slices.ContainsFunc(installed, func(r netlink.Route) bool { return serves(r, route) }) {
				faults = append(faults, fmt.Errorf("the container lacks its route to %s", route.Dst))
			}
		}
		return errors.Join(faults...)
	})
}
