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

// A setting is something about a link that Cleat may have to change. On a link that
// Cleat did not make, every change goes through change, and is undone by PlanRestoration.
type setting struct {
	name string
	// get fails with fs.ErrNotExist if the link has no such setting.
	get func(netlink.Link) (string, error)
	set func(link netlink.Link, value string) error
	// temporary says that it is put back while the link lives, and so is recorded on Cleat's own links too.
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

// attribute makes a setting of a number that netlink reports.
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

// setDownKeepingAddresses keeps the IPv6 addresses that the link had before it was raised.
func setDownKeepingAddresses(link netlink.Link) error {
	keep := ipv6Setting("keep_addr_on_down")
	was, err := keep.get(link)
	if err != nil {
		return netlink.LinkSetDown(link) // It has no IPv6.
	}
	return errors.Join(keep.set(link, "1"), netlink.LinkSetDown(link), keep.set(link, was))
}

// newLinks stands for the settings that a new link starts with.
var newLinks = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "default"}}

// ensure is change for a caller that does not hold LockSettings.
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

// change gives a setting the value, unless the link has no such setting. The caller holds LockSettings.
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

// original returns the last value that somebody else gave the setting, which has the value now.
func (s setting) original(link netlink.Link, now string, book *ledger.Ledger) string {
	if earlier, found := s.recorded(link, book); found && earlier.Set == now {
		return earlier.Was
	}
	return now
}

// ensureIPv6 sets an IPv6 setting of a link that Cleat made, unless it has no IPv6.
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

// Restoration is one step in putting back what Cleat has changed on others' links. With no Do, it tells of something that stays.
type Restoration struct {
	Text string
	Do   func() error
}

// restorable has the settings that can be put back. Lowering a link comes last, as routes need it up.
var restorable = []setting{replacedAddresses, acceptRA, proxyNDP, srcValidMark, ingressQdisc, linkLocalLearning, promiscuous, linkMTU, disableIPv6, adminUp}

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
				plan = append(plan, Restoration{Text: fmt.Sprintf("do not put back %s on %s, since %s may need it as it is", describeOriginal(record), name, strings.Join(users, ", "))})
			} else {
				plan = append(plan, Restoration{fmt.Sprintf("put back %s on %s", describeOriginal(record), name), func() error { return s.putBack(record, book) }})
			}
		}
	}
	if len(listening) > 0 {
		plan = append(plan, Restoration{Text: fmt.Sprintf(
			"keep accept_ra=2 on %s, which hears no router without it while IPv6 forwarding is on; it was 1", strings.Join(listening, ", "))})
	}
	return plan, err
}

// describeOriginal says what putting back would give the link.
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

// stillChanged returns the link, under whatever name, if there is anything to put back on it.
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

// putBack undoes a change, and forgets it.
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

// users names the ports that have come since Cleat first used a bridge, and may need a setting as it is.
// Any of them needs the bridge up. The containers of another plugin, as after a handover, need all that Cleat's did.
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
	return slices.DeleteFunc(ports, func(port netlink.Link) bool { return IsOwn(port) || slices.Contains(earlier.Ports, port.Attrs().Name) }), err
}
