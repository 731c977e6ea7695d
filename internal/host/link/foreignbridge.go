package link

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A foreign bridge is one that Cleat did not make. A bridge takes the lowest MAC address and the lowest MTU of
// its ports, until they have been set explicitly. Setting them to their current values pins them, and Linux
// has no way to unpin them.

// These settings are only notes in the ledger, with nothing to put back.
var (
	pinnedMAC    = setting{name: "address"}
	earlierPorts = setting{name: "ports"}
)

type foreignBridge struct {
	netlink.Link
	book *ledger.Ledger
	// ports has to list every link on the host. To keep its cost flat, an ADD to a bridge that
	// is in use must not call it.
	ports func() ([]netlink.Link, error)
}

// prepareForeign makes sure that a foreign bridge stays as it is when a port with the given MTU is added and removed. The
// caller holds LockSettings.
func prepareForeign(bridge netlink.Link, mtu int, book *ledger.Ledger) error {
	b := foreignBridge{bridge, book, sync.OnceValues(func() ([]netlink.Link, error) { return portsOf(bridge) })}
	if err := cmp.Or(b.recordPorts(), b.pinMAC(), b.pinMTU(mtu), b.ignoreContainersRA()); err != nil {
		return fmt.Errorf("prepare bridge %s: %w", bridge.Attrs().Name, err)
	}
	return nil
}

// recordPorts records the ports that the bridge had before Cleat used it. Uninstalling then knows that they do
// not need Cleat's changes.
func (b foreignBridge) recordPorts() error {
	if _, found := earlierPorts.recorded(b, b.book); found {
		return nil
	}
	ports, err := b.ports()
	if err != nil {
		return err
	}
	record := earlierPorts.record(b, "", "")
	// If an earlier release of Cleat has used the bridge, any of its ports may have been added since.
	notes, _ := b.book.AllShared()
	usedBefore := slices.ContainsFunc(notes, func(note ledger.Shared) bool {
		return note.Bridge != "" && HasAddress(record.Link, note.Gateway)
	})
	for _, port := range ports {
		if isForeign(port) && !usedBefore {
			record.Ports = append(record.Ports, port.Attrs().Name)
		}
	}
	return cmp.Or(b.book.PruneSettings(), b.book.SaveSetting(record))
}

// awaitOwner refuses a repair while the owner of a foreign bridge has removed it, as a network manager does during a
// restart. If Cleat made the bridge, the owner could not. If Cleat joined one that still lacks its NIC, the bridge would
// lose that NIC's MAC address and router. The exception is a bridge that had only containers and is their gateway: that
// is assumed to be another plugin's, which would never make it again.
func awaitOwner(want ledger.Bridge, book *ledger.Ledger) error {
	earlier, shared := book.LastSetting(want.Name, earlierPorts.name)
	bridge, err := byName(want.Name)
	if !shared || err != nil || bridge != nil && (IsOwn(bridge) || bridge.Attrs().Index == earlier.Index) {
		return err
	}
	hadUplink := slices.ContainsFunc(earlier.Ports, func(name string) bool { return !strings.HasPrefix(name, "veth") })
	if bridge == nil && (hadUplink || len(want.Gateways) == 0) {
		return fmt.Errorf("bridge %s is gone, and Cleat did not make it; bring it back, or restart the container", want.Name)
	} else if bridge == nil || !hadUplink {
		return nil
	}
	ports, err := portsOf(bridge)
	if err == nil && !slices.ContainsFunc(ports, isForeign) {
		err = fmt.Errorf("bridge %s was made anew without its port %s; bring it back, or restart the container",
			want.Name, earlier.Ports[0])
	}
	return err
}

// pinMAC pins the bridge's MAC address, since containers know their gateway by it, whoever gave the
// bridge the gateway address.
func (b foreignBridge) pinMAC() error {
	if record, _ := pinnedMAC.recorded(b, b.book); record.Set == macOf(b) {
		return nil
	}
	ports, err := b.ports()
	if err != nil {
		return err
	}
	mac := b.Attrs().HardwareAddr
	if slices.Max(mac) == 0 {
		mac = RandomMAC() // A bridge has no address once its last port has left.
	}
	// An address that belongs to no port is already pinned. A NIC's address needs no pinning, since Cleat's
	// ports have higher addresses.
	if len(ports) == 0 || slices.ContainsFunc(ports, func(port netlink.Link) bool {
		return macOf(port) == mac.String() && (port.Type() == "veth" || port.Type() == "tuntap" || mac[0] == markByte)
	}) {
		if err := keepingNeighbours(b, func() error { return netlink.LinkSetHardwareAddr(b, mac) }); err != nil {
			return fmt.Errorf("pin its MAC address: %w", err)
		}
	}
	return b.book.SaveSetting(pinnedMAC.record(b, macOf(b), mac.String()))
}

// keepingNeighbours runs change, and then puts back the link's static neighbour entries, which the kernel deletes
// when a MAC address is set.
func keepingNeighbours(link netlink.Link, change func() error) error {
	entries, err := kernel.Dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(link.Attrs().Index, netlink.FAMILY_ALL) })
	if err != nil {
		return err
	}
	err = change()
	for _, entry := range entries {
		if entry.State == netlink.NUD_PERMANENT && entry.IP != nil {
			err = errors.Join(err, netlink.NeighSet(&entry))
		}
	}
	return err
}

// pinMTU pins the bridge's MTU. It sets another value and then the old one, since the kernel ignores a
// request for the current value.
func (b foreignBridge) pinMTU(portMTU int) error {
	mtu := b.Attrs().MTU
	if record, _ := linkMTU.recorded(b, b.book); record.Set == strconv.Itoa(mtu) {
		if record.Was == record.Set {
			return nil
		}
		mtu, _ = strconv.Atoi(record.Was) // An earlier call was killed between the two writes.
	} else if would, err := b.wouldLoseMTU(portMTU); !would {
		return err
	}
	// The temporary value is higher if possible, since a lower one would permanently lower the MTU of the
	// VLAN links on the bridge.
	other := mtu + 1
	if mtu == maxMTU {
		other = mtu - 1
	}
	// The IPv6 MTU can be lower than the link's, and the kernel resets it whenever the link's changes.
	ipv6MTU := ipv6Setting("mtu")
	was, noIPv6 := ipv6MTU.get(b)
	keepIPv6MTU := noIPv6 == nil && mtu == b.Attrs().MTU
	var err error
	if keepIPv6MTU {
		// A route whose MTU equals the IPv6 MTU, as an advertised route's does, would rise with it, and no later
		// advertisement would lower it again.
		err = ipv6MTU.set(b, strconv.Itoa(mtu))
	}
	err = cmp.Or(err, linkMTU.change(b, strconv.Itoa(other), b.book), netlink.LinkSetMTU(b, mtu))
	if keepIPv6MTU {
		err = cmp.Or(err, ipv6MTU.set(b, was))
	}
	if err != nil {
		return fmt.Errorf("pin its MTU: %w", err)
	}
	return b.book.SaveSetting(linkMTU.record(b, strconv.Itoa(mtu), strconv.Itoa(mtu)))
}

// wouldLoseMTU reports whether adding a port with portMTU would change an MTU that somebody has chosen for the bridge.
func (b foreignBridge) wouldLoseMTU(portMTU int) (bool, error) {
	mtu := b.Attrs().MTU
	lower := cmp.Or(portMTU, ethernetMTU) < mtu
	if !lower && (mtu == ethernetMTU || hasActivePort(b)) {
		return false, nil
	}
	ports, err := b.ports()
	if len(ports) == 0 {
		return err == nil && mtu != ethernetMTU, err // A bridge returns to 1500 when its last port leaves.
	}
	// A bridge of Flannel's pods has to follow the overlay's MTU.
	forPods := portMTU != 0 && b.Attrs().Name == flannelBridge && !slices.ContainsFunc(ports, func(port netlink.Link) bool {
		return port.Type() != "veth"
	})
	return lower && !forPods && slices.ContainsFunc(ports, isForeign), nil
}

// ignoreContainersRA turns accept_ra off, so that containers cannot give the host routes or addresses. It does so
// only if the bridge leads to nothing else. If the host may have a router there, containers are trusted like any
// other machine on that link.
func (b foreignBridge) ignoreContainersRA() error {
	now, _ := acceptRA.get(b) // A link without IPv6 has no such setting.
	if now == "" || now == ignoreRA || hasActivePort(b) {
		return nil
	}
	// An administrator who sets accept_ra=2 expects a router, unless the link only inherited that value from
	// a default that Cleat set.
	if _, inherited := acceptRA.recorded(newLinks, b.book); acceptRA.original(b, now, b.book) == acceptRAAlways && !inherited {
		return nil
	}
	ports, portsErr := b.ports()
	addresses, err := addressesOf(b)
	advertised := slices.ContainsFunc(addresses, func(a netlink.Addr) bool {
		return a.IP.To4() == nil && a.Flags&unix.IFA_F_PERMANENT == 0
	})
	if err := cmp.Or(portsErr, err); err != nil || len(ports) > 0 || advertised {
		return err
	}
	return acceptRA.change(b, ignoreRA, b.book)
}
