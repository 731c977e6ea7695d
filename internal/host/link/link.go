// Package link makes, checks and removes network links, with their addresses, routes and settings. Unless a function is
// given a namespace, it works in that of the calling thread.
package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// byName returns the link of that name, or nil if there is none.
func byName(name string) (netlink.Link, error) {
	found, err := netlink.LinkByName(name)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look up link %s: %w", name, err)
	}
	return found, nil
}

// requireLink is byName for a link that must exist.
func requireLink(name string) (netlink.Link, error) {
	found, err := byName(name)
	if found == nil && err == nil {
		err = fmt.Errorf("link %s does not exist", name)
	}
	return found, err
}

// Exists reports whether some link has this name.
func Exists(name string) bool {
	found, _ := byName(name)
	return found != nil
}

// Find returns the link, or nil if it is gone. A link of Cleat's is found even if it has been renamed: by its
// index, or in a list of all links if the record has no index. To find many links, use a Finder.
func Find(host ledger.HostLink) (netlink.Link, error) { return new(Finder).Find(host) }

// Finder finds many links, and lists the host's links at most once. The zero value is ready to use.
type Finder struct{ indexByMark map[string]int }

// Find is like the function of that name, but may miss a link that was both made and renamed since an earlier call.
func (f *Finder) Find(host ledger.HostLink) (netlink.Link, error) {
	found, err := findByName(host)
	if found != nil || err != nil || !IsMark(host.MAC) {
		return found, err
	} else if host.Index == 0 {
		if host.Index, err = f.indexOf(host.MAC); host.Index == 0 {
			return nil, err
		}
	}
	found, err = netlink.LinkByIndex(host.Index)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing || err == nil && !hasOwnMark(found, host) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look up link %s: %w", host.Name, err)
	}
	return found, nil
}

// indexOf returns the index of the link that has a mark, or 0.
func (f *Finder) indexOf(mark string) (int, error) {
	if f.indexByMark == nil {
		links, err := All()
		if err != nil {
			return 0, err
		}
		f.indexByMark = map[string]int{}
		for _, found := range slices.Backward(links) {
			f.indexByMark[markOf(found)] = found.Attrs().Index
		}
	}
	return f.indexByMark[mark], nil
}

// findByName is Find for a link that has not been renamed.
func findByName(host ledger.HostLink) (netlink.Link, error) {
	found, err := byName(host.Name)
	if found == nil || !isMarked(found, host) {
		return nil, err
	}
	return found, nil
}

func macOf(found netlink.Link) string { return found.Attrs().HardwareAddr.String() }

// Delete removes the link, if it is still there.
func Delete(host ledger.HostLink) error {
	found, err := Find(host)
	if found == nil || kernel.DeleteLinkAsync(found.Attrs().Index) {
		return err
	}
	if err := netlink.LinkDel(found); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete link %s: %w", host.Name, err)
	}
	return nil
}

// Attributes returns the attributes with which to create a link that has the name and the mark of host.
func Attributes(host ledger.HostLink, mtu int) (attrs netlink.LinkAttrs, err error) {
	attrs = netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = host.Name, mtu
	attrs.HardwareAddr, err = net.ParseMAC(host.MAC)
	return attrs, err
}

// Create adds a link and marks it. If a link of Cleat's already has the name, it belongs to the same attachment and has
// lost its record, so it is replaced. That does not hold for Calico's names, which identify a pod and not an attachment.
// addresses are those of the container behind a veth.
func Create(added netlink.Link, addresses ...netip.Prefix) error {
	name := added.Attrs().Name
	err := netlink.LinkAdd(added)
	if errors.Is(err, unix.EEXIST) && !strings.HasPrefix(name, "cali") {
		if leftover, ok, _ := Recover(name); ok && Delete(leftover) == nil {
			err = netlink.LinkAdd(added)
		}
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		return cni.UnsupportedField.Errorf("create link %s: %w; load the kernel module %s", name, err, added.Type())
	} else if err != nil {
		return fmt.Errorf("create link %s: %w", name, err)
	}
	return mark(added, addresses...)
}

// Named returns the link of that name, or nil.
func Named(name string) (netlink.Link, error) { return byName(name) }

// All lists the links of the caller's namespace.
func All() ([]netlink.Link, error) {
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list links: %w", err)
	}
	return links, nil
}

// NameOf returns the name of the link with that index, or "" if there is none.
func NameOf(index int) string {
	if found, err := netlink.LinkByIndex(index); err == nil {
		return found.Attrs().Name
	}
	return ""
}

// MACOf returns the MAC address of a container's interface.
func MACOf(ns *kernel.Namespace, ifName string) (mac string, _ error) {
	err := ns.Do(func() (err error) { mac, err = HostMAC(ifName); return err })
	return mac, err
}

// HostMAC returns the MAC address of a link in the caller's namespace.
func HostMAC(name string) (string, error) {
	found, err := requireLink(name)
	if err != nil {
		return "", err
	}
	return macOf(found), nil
}

// Probe returns an error if the kernel cannot make a link of this type. It tries in a new namespace.
func Probe(kind string) error {
	return kernel.InNewNamespace(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = "probe"
		return netlink.LinkAdd(&netlink.GenericLink{LinkAttrs: attrs, LinkType: kind})
	})
}
