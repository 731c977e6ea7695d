package link

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"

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
	raised      = flagSetting("up", unix.IFF_UP, netlink.LinkSetUp, lowerWithAddresses)
	linkMTU     = attribute("mtu", func(attrs *netlink.LinkAttrs) int { return attrs.MTU }, netlink.LinkSetMTU)
)

// lowerWithAddresses keeps the IPv6 addresses that the link had before it was raised.
func lowerWithAddresses(link netlink.Link) error {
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
