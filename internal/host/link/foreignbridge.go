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

// A foreign bridge is one that Cleat did not make. Until its MAC address and its MTU have been set, a bridge
// takes the lowest of its ports'. Setting them to what they are pins them, and Linux has no way to unpin them.

// The records that have nothing to put back.
var (
	pinnedMAC    = setting{name: "address"}
	earlierPorts = setting{name: "ports"}
)

type foreignBridge struct {
	netlink.Link
	book *ledger.Ledger
	// ports lists every link, which an ADD to a bridge that is in use must not need.
	ports func() ([]netlink.Link, error)
}

// prepareForeign keeps a foreign bridge as it is when a port with that MTU comes and goes. The caller holds LockSettings.
func prepareForeign(bridge netlink.Link, mtu int, book *ledger.Ledger) error {
	b := foreignBridge{bridge, book, sync.OnceValues(func() ([]netlink.Link, error) { return portsOf(bridge) })}
	if err := cmp.Or(b.recordPorts(), b.pinMAC(), b.pinMTU(mtu), b.ignoreContainersRA()); err != nil {
		return fmt.Errorf("prepare bridge %s: %w", bridge.Attrs().Name, err)
	}
	return nil
}

// recordPorts tells uninstalling which ports were there without what Cleat adds.
func (b foreignBridge) recordPorts() error {
	if _, found := earlierPorts.recorded(b, b.book); found {
		return nil
	}
	ports, err := b.ports()
	if err != nil {
		return err
	}
	record := earlierPorts.record(b, "", "")
	// If an earlier release has used the bridge, any port may have come since.
	notes, _ := b.book.AllShared()
	usedBefore := slices.ContainsFunc(notes, func(note ledger.Shared) bool { return note.Bridge != "" && HasAddress(record.Link, note.Gateway) })
	for _, port := range ports {
		if isForeign(port) && !usedBefore {
			record.Ports = append(record.Ports, port.Attrs().Name)
		}
	}
	return cmp.Or(b.book.PruneSettings(), b.book.SaveSetting(record))
}

// awaitOwner refuses a repair while the maker of a foreign bridge has taken it away, as a network manager does to restart it.
// A bridge of Cleat's would be in the way of theirs, and one that still lacks its NIC would lose that NIC's address and router.
// A bridge that had only containers, and is their gateway, is taken to be another plugin's, which would not make it again.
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
		err = fmt.Errorf("bridge %s was made anew without its port %s; bring it back, or restart the container", want.Name, earlier.Ports[0])
	}
	return err
}

// pinMAC keeps the address by which containers know their gateway, whoever gave the bridge that.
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
	// An address that is no port's is pinned already. That of a NIC stays, since Cleat's ports have higher ones.
	if len(ports) == 0 || slices.ContainsFunc(ports, func(port netlink.Link) bool {
		return macOf(port) == mac.String() && (port.Type() == "veth" || port.Type() == "tuntap" || mac[0] == markByte)
	}) {
		if err := keepingNeighbours(b, func() error { return netlink.LinkSetHardwareAddr(b, mac) }); err != nil {
			return fmt.Errorf("pin its MAC address: %w", err)
		}
	}
	return b.book.SaveSetting(pinnedMAC.record(b, macOf(b), mac.String()))
}

// keepingNeighbours puts back the static neighbour entries, which setting a MAC address deletes.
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

// pinMTU sets the MTU to another value and back, since the kernel ignores a request for the same.
func (b foreignBridge) pinMTU(portMTU int) error {
	mtu := b.Attrs().MTU
	if record, _ := linkMTU.recorded(b, b.book); record.Set == strconv.Itoa(mtu) {
		if record.Was == record.Set {
			return nil
		}
		mtu, _ = strconv.Atoi(record.Was) // A call was killed half way.
	} else if would, err := b.wouldLoseMTU(portMTU); !would {
		return err
	}
	// A lower value would lower the VLANs on the bridge for good.
	other := mtu + 1
	if mtu == maxMTU {
		other = mtu - 1
	}
	ipv6MTU := ipv6Setting("mtu") // It can be lower than the link's, and follows every change of that.
	was, noIPv6 := ipv6MTU.get(b)
	keepIPv6MTU := noIPv6 == nil && mtu == b.Attrs().MTU
	var err error
	if keepIPv6MTU {
		// A route whose MTU equals it, as an advertised one's does, would follow too, and no later advertisement would lower it.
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

// wouldLoseMTU reports whether a port with that MTU would take an MTU from the bridge that somebody has chosen.
func (b foreignBridge) wouldLoseMTU(portMTU int) (bool, error) {
	mtu := b.Attrs().MTU
	lower := cmp.Or(portMTU, ethernetMTU) < mtu
	if !lower && (mtu == ethernetMTU || hasActivePort(b)) {
		return false, nil
	}
	ports, err := b.ports()
	if len(ports) == 0 {
		return err == nil && mtu != ethernetMTU, err // It returns to that when its last port leaves.
	}
	// A bridge of Flannel's pods has to follow the overlay's MTU.
	forPods := portMTU != 0 && b.Attrs().Name == flannelBridge && !slices.ContainsFunc(ports, func(port netlink.Link) bool { return port.Type() != "veth" })
	return lower && !forPods && slices.ContainsFunc(ports, isForeign), nil
}

// ignoreContainersRA stops containers from giving the host routes or addresses, if the bridge leads to nobody else.
// Where the host may have a router on the bridge, containers are like any other machine on that link.
func (b foreignBridge) ignoreContainersRA() error {
	now, _ := acceptRA.get(b) // A link with no IPv6 has none.
	if now == "" || now == ignoreRA || hasActivePort(b) {
		return nil
	}
	// An administrator who writes 2 expects a router. A new link also gets that value from Cleat's default.
	if _, inherited := acceptRA.recorded(newLinks, b.book); acceptRA.original(b, now, b.book) == acceptRAAlways && !inherited {
		return nil
	}
	ports, portsErr := b.ports()
	addresses, err := addressesOf(b)
	advertised := slices.ContainsFunc(addresses, func(a netlink.Addr) bool { return a.IP.To4() == nil && a.Flags&unix.IFA_F_PERMANENT == 0 })
	if err := cmp.Or(portsErr, err); err != nil || len(ports) > 0 || advertised {
		return err
	}
	return acceptRA.change(b, ignoreRA, b.book)
}
