package link

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Restoration is one step in putting back what Cleat has changed on others' links. With no Do, it tells of something that stays.
type Restoration struct {
	Text string
	Do   func() error
}

// restorable has the settings that can be put back. Lowering a link comes last, as routes need it up.
var restorable = []setting{displaced, acceptRA, proxyNDP, srcValidMark, ingressQdisc, linkLocalLearning, promiscuous, linkMTU, disableIPv6, raised}

// PlanRestoration lists the steps that undo this boot's changes. A setting that somebody has changed since is theirs, and stays.
func PlanRestoration(book *ledger.Ledger) (plan []Restoration, _ error) {
	records, err := book.Settings()
	var listening []string
	for _, s := range restorable {
		for _, record := range records {
			if record.Name != s.name {
				continue
			}
			link := s.stillChanged(record)
			if link == nil || IsOwn(link) {
				continue
			}
			name := link.Attrs().Name
			if s.name == acceptRA.name && record.Set == acceptRAAlways && forwards(kernel.IPv6) {
				listening = append(listening, name)
			} else if users := s.users(link, book); len(users) > 0 {
				plan = append(plan, Restoration{Text: fmt.Sprintf("do not put back %s on %s, since %s may need it as it is", before(record), name, strings.Join(users, ", "))})
			} else {
				plan = append(plan, Restoration{fmt.Sprintf("put back %s on %s", before(record), name), func() error { return s.putBack(record, book) }})
			}
		}
	}
	if len(listening) > 0 {
		plan = append(plan, Restoration{Text: fmt.Sprintf(
			"keep accept_ra=2 on %s, which hears no router without it while IPv6 forwarding is on; it was 1", strings.Join(listening, ", "))})
	}
	return plan, err
}

// before says what putting back would give the link.
func before(record ledger.Setting) string {
	if record.Name != displaced.name {
		return record.Name + "=" + record.Was
	}
	var addresses []string
	for _, address := range record.Addresses {
		addresses = append(addresses, address.Prefix.String())
	}
	return strings.Join(addresses, ", ")
}

// stillChanged returns the link, under whatever name, if there is anything to put back on it.
func (s setting) stillChanged(record ledger.Setting) netlink.Link {
	var link netlink.Link = newLinks
	if record.Index != 0 {
		if link, _ = netlink.LinkByIndex(record.Index); link == nil {
			return nil
		}
	}
	if s.name == displaced.name {
		return link
	}
	if now, _ := s.get(link); now != record.Set || now == record.Was {
		return nil
	}
	return link
}

// putBack undoes a change, and forgets it.
func (s setting) putBack(record ledger.Setting, book *ledger.Ledger) (err error) {
	if link := s.stillChanged(record); link != nil && s.name == displaced.name {
		err = restoreAddresses(link, record)
	} else if link != nil {
		err = s.set(link, record.Was)
	}
	if err != nil {
		return fmt.Errorf("put back %s on %s: %w", before(record), record.Link, err)
	}
	return book.ForgetSetting(record)
}

// users names the ports that have come since Cleat first used a bridge, and may need a setting as it is.
// Any of them needs the bridge up. The containers of another plugin, as after a handover, need all that Cleat's did.
func (s setting) users(link netlink.Link, book *ledger.Ledger) (names []string) {
	if link.Type() != "bridge" {
		return nil
	}
	ports, _ := laterPorts(link, book)
	for _, port := range ports {
		if s.name == raised.name || s.name == disableIPv6.name || port.Type() == "veth" && port.Attrs().NetNsID >= 0 {
			names = append(names, port.Attrs().Name)
		}
	}
	return names
}

// laterPorts lists the foreign ports that a bridge did not have before Cleat first used it.
func laterPorts(bridge netlink.Link, book *ledger.Ledger) ([]netlink.Link, error) {
	earlier, _ := earlierPorts.recorded(bridge, book)
	ports, err := portsOf(bridge)
	return slices.DeleteFunc(ports, func(port netlink.Link) bool { return IsOwn(port) || slices.Contains(earlier.Ports, port.Attrs().Name) }), err
}

// GatewayInUse reports whether others may need a gateway that Cleat put on a foreign bridge:
// a port has come since, or the host has a neighbour in that subnet behind an earlier one.
func GatewayInUse(name string, gateway netip.Prefix, book *ledger.Ledger) bool {
	bridge, err := byName(name)
	if bridge == nil {
		return err != nil
	}
	if later, err := laterPorts(bridge, book); err != nil || len(later) > 0 {
		return true
	}
	list := func(index, family int) ([]netlink.Neigh, error) {
		return kernel.Dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(index, family) })
	}
	ports, portsErr := portsOf(bridge)
	neighbours, neighboursErr := list(bridge.Attrs().Index, int(kernel.FamilyOf(gateway.Addr())))
	learned, err := list(0, unix.AF_BRIDGE)
	return portsErr != nil || neighboursErr != nil || err != nil || slices.ContainsFunc(learned, func(entry netlink.Neigh) bool {
		return slices.ContainsFunc(ports, func(port netlink.Link) bool { return port.Attrs().Index == entry.LinkIndex && isForeign(port) }) &&
			slices.ContainsFunc(neighbours, func(neighbour netlink.Neigh) bool {
				return gateway.Contains(kernel.Addr(neighbour.IP)) && slices.Equal(neighbour.HardwareAddr, entry.HardwareAddr)
			})
	})
}
