package link

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A setting is a property of a link that Cleat may have to change. On a foreign link, every change goes through the
// method change, which records it so that PlanRestoration can undo it.
type setting struct {
	name string
	// get fails with fs.ErrNotExist if the link has no such setting.
	get func(netlink.Link) (string, error)
	set func(link netlink.Link, value string) error
	// temporary means that the setting is put back while the link still exists, so it is recorded
	// on Cleat's own links too.
	temporary bool
}

func ipv6Setting(name string) setting { return sysctlSetting("ipv6", name) }

func sysctlSetting(protocol, name string) setting {
	sysctl := func(link netlink.Link) kernel.Sysctl { return kernel.LinkSysctl(protocol, link.Attrs().Name, name) }
	return setting{
		name: name,
		get:  func(link netlink.Link) (string, error) { return sysctl(link).Get() },
		set:  func(link netlink.Link, value string) error { return sysctl(link).Set(value) },
	}
}

// attribute returns a setting for a numeric netlink attribute of a link.
func attribute(name string, read func(*netlink.LinkAttrs) int, write func(netlink.Link, int) error) setting {
	return setting{
		name: name,
		get: func(link netlink.Link) (string, error) {
			now, err := netlink.LinkByIndex(link.Attrs().Index)
			if err != nil {
				return "", err
			}
			return strconv.Itoa(read(now.Attrs())), nil
		},
		set: func(link netlink.Link, value string) error {
			number, err := strconv.Atoi(value)
			if err != nil {
				return err
			}
			return write(link, number)
		},
	}
}

func flagSetting(name string, flag uint32, on, off func(netlink.Link) error) setting {
	read := func(attrs *netlink.LinkAttrs) int { return int(min(attrs.RawFlags&flag, 1)) }
	return attribute(name, read, func(link netlink.Link, value int) error {
		if value == 0 {
			return off(link)
		}
		return on(link)
	})
}

var (
	acceptRA    = ipv6Setting("accept_ra")
	disableIPv6 = ipv6Setting("disable_ipv6")
	proxyNDP    = ipv6Setting("proxy_ndp")
	promiscuous = flagSetting("promisc", unix.IFF_PROMISC, netlink.SetPromiscOn, netlink.SetPromiscOff)
	adminUp     = flagSetting("up", unix.IFF_UP, netlink.LinkSetUp, setDownKeepingAddresses)
	linkMTU     = attribute("mtu", func(attrs *netlink.LinkAttrs) int { return attrs.MTU }, netlink.LinkSetMTU)
)

// setDownKeepingAddresses sets a link down without losing its IPv6 addresses, which it had before Cleat set it up.
func setDownKeepingAddresses(link netlink.Link) error {
	keep := ipv6Setting("keep_addr_on_down")
	was, err := keep.get(link)
	if err != nil {
		return netlink.LinkSetDown(link) // It has no IPv6.
	}
	return errors.Join(keep.set(link, "1"), netlink.LinkSetDown(link), keep.set(link, was))
}

// newLinks is a pseudo-link whose sysctls are the defaults for new links.
var newLinks = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "default"}}

// ensure is like change, for a caller that does not hold LockSettings.
func (s setting) ensure(link netlink.Link, value string, book *ledger.Ledger) error {
	if now, _ := s.get(link); now == value {
		return nil
	}
	lock, err := book.LockSettings()
	if err != nil {
		return err
	}
	defer lock.Release()
	return s.change(link, value, book)
}

// change records a setting's old value and sets the new one. It does nothing if the link has no such setting. The
// caller holds LockSettings.
func (s setting) change(link netlink.Link, value string, book *ledger.Ledger) error {
	was, err := s.get(link)
	if err == nil && was != value {
		if s.temporary || !IsOwn(link) {
			err = book.SaveSetting(s.record(link, s.original(link, was, book), value))
		}
		if err == nil {
			err = s.set(link, value)
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("set %s of %s: %w", s.name, link.Attrs().Name, err)
	}
	return nil
}

func (s setting) record(link netlink.Link, was, set string) ledger.Setting {
	return ledger.Setting{Link: link.Attrs().Name, Index: link.Attrs().Index, Name: s.name, Was: was, Set: set}
}

func (s setting) recorded(link netlink.Link, book *ledger.Ledger) (ledger.Setting, bool) {
	return book.Setting(link.Attrs().Name, link.Attrs().Index, s.name)
}

// original returns the last value that somebody other than Cleat gave the setting. now is its current value.
func (s setting) original(link netlink.Link, now string, book *ledger.Ledger) string {
	if earlier, found := s.recorded(link, book); found && earlier.Set == now {
		return earlier.Was
	}
	return now
}

// ensureIPv6 sets an IPv6 sysctl of a link that Cleat made. It does nothing if the link has no IPv6.
func ensureIPv6(link, setting, value string) error {
	if err := kernel.LinkSysctl("ipv6", link, setting).Ensure(value); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func enableIPv6(link string) error {
	err := kernel.LinkSysctl("ipv6", link, "disable_ipv6").Ensure("0")
	if errors.Is(err, fs.ErrNotExist) {
		return errNoIPv6(link)
	}
	return err
}

func errNoIPv6(link string) error {
	return fmt.Errorf("%s cannot have an IPv6 address: the kernel has IPv6 off, or the MTU is under 1280", link)
}

// Restoration is one step in undoing Cleat's changes to foreign links. If Do is nil, Text describes a change that stays.
type Restoration struct {
	Text string
	Do   func() error
}

// restorable lists the settings that can be put back, in order. Setting a link down comes last, since routes need it up.
var restorable = []setting{
	replacedAddresses, acceptRA, proxyNDP, srcValidMark, reversePathFilter, ingressQdisc, linkLocalLearning, promiscuous, linkMTU,
	disableIPv6, adminUp,
}

// PlanRestoration lists the steps that undo the changes made since boot. A setting that somebody else has changed
// since then is left alone.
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
				text := fmt.Sprintf("do not put back %s on %s, since %s may need it as it is",
					describeOriginal(record), name, strings.Join(users, ", "))
				plan = append(plan, Restoration{Text: text})
			} else {
				text := fmt.Sprintf("put back %s on %s", describeOriginal(record), name)
				plan = append(plan, Restoration{text, func() error { return s.putBack(record, book) }})
			}
		}
	}
	if len(listening) > 0 {
		plan = append(plan, Restoration{Text: fmt.Sprintf(
			"keep accept_ra=2 on %s, which hears no router without it while IPv6 forwarding is on; it was 1",
			strings.Join(listening, ", "))})
	}
	return plan, err
}

// describeOriginal describes, for the operator, what undoing a change would put back on the link.
func describeOriginal(record ledger.Setting) string {
	if record.Name != replacedAddresses.name {
		return record.Name + "=" + record.Was
	}
	var addresses []string
	for _, address := range record.Addresses {
		addresses = append(addresses, address.Prefix.String())
	}
	return strings.Join(addresses, ", ")
}

// stillChanged returns the record's link, even if it was renamed, if it still has Cleat's change.
// Otherwise it returns nil.
func (s setting) stillChanged(record ledger.Setting) netlink.Link {
	var link netlink.Link = newLinks
	if record.Index != 0 {
		if link, _ = netlink.LinkByIndex(record.Index); link == nil {
			return nil
		}
	}
	if s.name == replacedAddresses.name {
		return link
	}
	if now, _ := s.get(link); now != record.Set || now == record.Was {
		return nil
	}
	return link
}

// putBack undoes a change, and deletes its record.
func (s setting) putBack(record ledger.Setting, book *ledger.Ledger) (err error) {
	if link := s.stillChanged(record); link != nil && s.name == replacedAddresses.name {
		err = restoreAddresses(link, record)
	} else if link != nil {
		err = s.set(link, record.Was)
	}
	if err != nil {
		return fmt.Errorf("put back %s on %s: %w", describeOriginal(record), record.Link, err)
	}
	return book.ForgetSetting(record)
}

// users lists the foreign ports that were added after Cleat first used a bridge, and that may depend on Cleat's value of
// the setting. Every port needs the bridge to be up. Another plugin's containers, as after a handover, need every
// setting that Cleat's did.
func (s setting) users(link netlink.Link, book *ledger.Ledger) (names []string) {
	if link.Type() != "bridge" {
		return nil
	}
	ports, _ := laterPorts(link, book)
	for _, port := range ports {
		if s.name == adminUp.name || s.name == disableIPv6.name || port.Type() == "veth" && port.Attrs().NetNsID >= 0 {
			names = append(names, port.Attrs().Name)
		}
	}
	return names
}

// laterPorts lists the foreign ports that a bridge did not have before Cleat first used it.
func laterPorts(bridge netlink.Link, book *ledger.Ledger) ([]netlink.Link, error) {
	earlier, _ := earlierPorts.recorded(bridge, book)
	ports, err := portsOf(bridge)
	return slices.DeleteFunc(ports, func(port netlink.Link) bool {
		return IsOwn(port) || slices.Contains(earlier.Ports, port.Attrs().Name)
	}), err
}
