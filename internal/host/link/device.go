package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// While a host device is in a container, its alias holds its name on the host. The reference plugin does the same, so
// either program can return a device that the other has moved.

// DeviceWithMAC returns the name of the host's link that has a MAC address, or "". A physical device wins over links that
// are stacked on it and share its address.
func DeviceWithMAC(mac string) (name string, _ error) {
	links, err := kernel.Dump(netlink.LinkList)
	for _, found := range links {
		if macOf(found) == mac && (name == "" || found.Type() == "device") {
			name = found.Attrs().Name
		}
	}
	return name, err
}

// DescribeDevice returns all the state that a link loses when it leaves the host, or nil if
// there is no link of that name.
func DescribeDevice(name string) (*ledger.Device, error) {
	found, err := byName(name)
	if found == nil {
		return nil, err
	} else if IsOwn(found) {
		return nil, cni.InvalidConfig.Errorf("%s belongs to one of Cleat's networks; choose another device", name)
	}
	attrs := found.Attrs()
	device := &ledger.Device{
		Name: attrs.Name, Index: attrs.Index, Alias: attrs.Alias, Bus: attrs.ParentDev,
		Physical: found.Type() == "device", Up: attrs.Flags&net.FlagUp != 0,
		Settings: current(found, everySetting),
	}
	if master, _ := netlink.LinkByIndex(attrs.MasterIndex); master != nil {
		device.Master = master.Attrs().Name
	}
	addresses, err := permanentAddressesOf(found)
	device.Addresses = prefixes(addresses)
	routes, routesErr := manualRoutesOf(found, unix.RT_TABLE_MAIN)
	device.Routes = routes
	return device, errors.Join(err, routesErr)
}

var everySetting = ledger.LinkSettings{MAC: "any", MTU: 1, Promisc: new(bool), Allmulti: new(bool), TxQLen: new(int)}

// permanentAddressesOf lists a link's addresses, except those that the kernel makes and those that expire, as from a
// router advertisement or DHCP.
func permanentAddressesOf(link netlink.Link) ([]netlink.Addr, error) {
	addresses, err := addressesOf(link)
	return slices.DeleteFunc(addresses, func(a netlink.Addr) bool {
		return a.Flags&unix.IFA_F_PERMANENT == 0 || a.IP.To4() == nil && a.IP.IsLinkLocalUnicast()
	}), err
}

// isDevice reports whether a link is the device. The alias must match, and so must one of the index, the MAC address and
// the bus address: the container may have changed the MAC address, and the kernel the index.
func isDevice(found netlink.Link, device ledger.Device) bool {
	attrs := found.Attrs()
	sameBus := device.Bus != "" && attrs.ParentDev == device.Bus
	return attrs.Alias == device.Name && (attrs.Index == device.Index || macOf(found) == device.Settings.MAC || sameBus)
}

func findDevice(device ledger.Device) (netlink.Link, error) {
	links, err := kernel.Dump(netlink.LinkList)
	if i := slices.IndexFunc(links, func(found netlink.Link) bool { return isDevice(found, device) }); i >= 0 {
		return links[i], nil
	}
	return nil, err
}

// move moves a link to another namespace and renames it in the same request, so that it cannot clash
// with a name on either side.
func move(found netlink.Link, to *kernel.Namespace, name string) error {
	target := nl.NewRtAttr(unix.IFLA_NET_NS_FD, nl.Uint32Attr(uint32(to.FD())))
	_, err := linkRequest(unix.RTM_SETLINK, found.Attrs().Index, target, nameAttribute(name)).Execute(unix.NETLINK_ROUTE, 0)
	return err
}

func moveToContainer(device ledger.Device, ns *kernel.Namespace, ifName string) error {
	found, err := netlink.LinkByIndex(device.Index)
	if err == nil {
		err = netlink.LinkSetAlias(found, device.Name)
	}
	if err == nil {
		err = move(found, ns, ifName)
	}
	if errors.Is(err, unix.EINVAL) {
		return cni.InvalidConfig.Errorf("move %s into the container: %w; Linux keeps lo, bridges, bonds and wireless links where they are",
			device.Name, err)
	} else if err != nil {
		return fmt.Errorf("move %s into the container: %w", device.Name, err)
	}
	return nil
}

// MoveToHost moves a device from ns back to the host, if it is in ns. interimName must be a name that is sure to be free.
func MoveToHost(device ledger.Device, ns *kernel.Namespace, interimName string) error {
	host, err := kernel.OpenOwnNamespace()
	if err != nil {
		return err
	}
	defer host.Close()
	return ns.Do(func() error {
		found, err := findDevice(device)
		if found != nil {
			err = move(found, host, interimName)
		}
		if err != nil {
			return fmt.Errorf("take %s back from the container: %w", device.Name, err)
		}
		return nil
	})
}

// AwaitDevice waits for the kernel to return a device to the host, which it does a moment after the
// device's namespace has ended.
func AwaitDevice(device ledger.Device) error {
	return await(device.Name+" did not come back to the host", settleTimeout, func() (bool, error) {
		found, err := findDevice(device)
		return found != nil, err
	})
}

// RestoreDevice gives a device that is back on the host its name and state again. If found is true, the device is the
// host's again even if there is an error, and a second try could do no better.
func RestoreDevice(device ledger.Device) (found bool, err error) {
	back, err := findDevice(device)
	if back == nil {
		return false, err
	}
	if back.Attrs().Name != device.Name {
		if err = cmp.Or(netlink.LinkSetDown(back), netlink.LinkSetName(back, device.Name)); err != nil {
			err = fmt.Errorf("it is called %s, since it cannot have its name: %w", back.Attrs().Name, err)
		}
	}
	errs := []error{err, apply(back, differing(device.Settings, current(back, device.Settings)))}
	if master, _ := byName(device.Master); device.Master != "" && master != nil {
		errs = append(errs, netlink.LinkSetMaster(back, master))
	}
	for _, address := range device.Addresses {
		errs = append(errs, addAddress(back, address, false, false))
	}
	if device.Up {
		errs = append(errs, netlink.LinkSetUp(back), addRoutes(back, device.Routes))
	}
	// The alias is restored last, so that if this call is killed, the next one still finds the device and finishes.
	return true, errors.Join(append(errs, netlink.LinkSetAlias(back, device.Alias))...)
}

// differing clears the settings that already have the wanted value, since some drivers refuse to set them at all.
func differing(want, have ledger.LinkSettings) ledger.LinkSettings {
	if want.MAC == have.MAC {
		want.MAC = ""
	}
	if want.MTU == have.MTU {
		want.MTU = 0
	}
	return want
}

// MovedDevice describes a host device that was moved into a container without a record. It returns nil unless the
// interface is the configured device, or has this MAC address or one of these IP addresses, because a stale namespace
// path can lead to any container.
func MovedDevice(ns *kernel.Namespace, ifName string, configured ledger.Device, mac string, addresses []netip.Addr) (device *ledger.Device, _ error) {
	err := ns.Do(func() error {
		inner, err := byName(ifName)
		if inner == nil || !cni.ValidLinkName(inner.Attrs().Alias) {
			return err
		}
		attrs := inner.Attrs()
		identified, err := hasAny(inner, cmp.Or(mac, configured.Settings.MAC), addresses)
		sameBus := configured.Bus != "" && strings.EqualFold(attrs.ParentDev, configured.Bus)
		if identified || attrs.Alias == configured.Name || sameBus {
			device = &ledger.Device{Name: attrs.Alias, Index: attrs.Index, Settings: ledger.LinkSettings{MAC: macOf(inner)}}
		}
		return err
	})
	return device, err
}
