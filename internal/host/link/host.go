// Package link makes, checks and removes links, and what is set on them.
package link

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	// A high address never becomes that of a bridge which follows its ports.
	markByte = 0xfe
	markText = "fe:"
	// One in 64 of the kernel's own random addresses starts with that too.
	secondMarkByte = 0xc1
	// The alias repeats the mark, and a name that stands for a tag, in case somebody changes either.
	aliasPrefix = "cleat "

	vethPrefix, ifbPrefix = "veth", "bwp"
)

// RandomMAC returns a locally administered unicast address.
func RandomMAC() net.HardwareAddr {
	mac := make(net.HardwareAddr, 6)
	_, _ = rand.Read(mac) // It never fails.
	mac[0] = mac[0]&0x7c | 0x02
	return mac
}

func marked(prefix string, tag ledger.Tag) ledger.HostLink {
	mac := RandomMAC()
	mac[0], mac[1] = markByte, secondMarkByte
	return ledger.HostLink{Name: (prefix + string(tag))[:unix.IFNAMSIZ-1], MAC: mac.String()}
}

// NewVeth names the host's end of an attachment's veth.
func NewVeth(tag ledger.Tag) ledger.HostLink { return marked(vethPrefix, tag) }

// NamedVeth is NewVeth for a link whose name is not its tag. Its mark is, so that RecoverVeth finds it.
func NamedVeth(name string, tag ledger.Tag) ledger.HostLink {
	mark, _ := hex.DecodeString(string(tag[:10])) // A tag is hex.
	return ledger.HostLink{Name: name, MAC: append(net.HardwareAddr{markByte}, mark...).String()}
}

// NewIFB names the device that queues an attachment's egress traffic.
func NewIFB(tag ledger.Tag) ledger.HostLink { return marked(ifbPrefix, tag) }

// byName returns nil if there is no such link.
func byName(name string) (netlink.Link, error) {
	found, err := netlink.LinkByName(name)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look up link %s: %w", name, err)
	}
	return found, nil
}

// need is byName for a link that must exist.
func need(name string) (netlink.Link, error) {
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
	if found != nil || err != nil || !strings.HasPrefix(host.MAC, markText) {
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

func isMarked(found netlink.Link, host ledger.HostLink) bool {
	return hasOwnMark(found, host) || macOf(found) == host.MAC && (host.Index == 0 || host.Index == found.Attrs().Index)
}

// hasOwnMark reports whether Cleat made the link with that mark. It needs no name to agree.
func hasOwnMark(found netlink.Link, host ledger.HostLink) bool {
	mark := markOf(found)
	return mark != "" && mark == host.MAC
}

// markOf returns the mark of a link of Cleat's. Without the alias, a bridge or a VLAN may only have taken a veth's address.
func markOf(found netlink.Link) string {
	if mark, _ := parseAlias(found); mark != "" {
		return mark
	} else if bearsMark(found) && (found.Type() == "veth" || found.Type() == "ifb") {
		return macOf(found)
	}
	return ""
}

// parseAlias returns nothing for another's link, and no name unless that stands for a tag.
func parseAlias(found netlink.Link) (mark, name string) {
	text, own := strings.CutPrefix(found.Attrs().Alias, aliasPrefix)
	if !own {
		return "", ""
	} else if mark, name, _ = strings.Cut(text, " "); strings.HasPrefix(mark, markText) {
		return mark, name
	}
	return text, ""
}

// OriginalName returns the name that NewVeth or NewIFB gave a link, and otherwise the one that it has.
func OriginalName(found netlink.Link) string {
	_, name := parseAlias(found)
	return cmp.Or(name, found.Attrs().Name)
}

// Identify returns the identity of a link as it is.
func Identify(found netlink.Link) ledger.HostLink {
	mark, _ := parseAlias(found)
	return ledger.HostLink{Name: found.Attrs().Name, MAC: cmp.Or(mark, macOf(found)), Index: found.Attrs().Index}
}

func macOf(found netlink.Link) string { return found.Attrs().HardwareAddr.String() }

// Recover finds a link of Cleat's by name alone, for when its record is lost.
func Recover(name string) (host ledger.HostLink, ok bool, err error) {
	found, err := byName(name)
	if found == nil {
		return host, false, err
	}
	return Identify(found), bearsMark(found), nil
}

// bearsMark is IsOwn for a link that may be too new to have its alias. It has its address from the start.
func bearsMark(found netlink.Link) bool {
	return bytes.HasPrefix(found.Attrs().HardwareAddr, []byte{markByte, secondMarkByte}) || IsOwn(found)
}

// RecoverVeth finds the host's end of an attachment's veth under any name. It may list every link.
func RecoverVeth(tag ledger.Tag) (host ledger.HostLink, ok bool, err error) {
	if host, ok, err = Recover(NewVeth(tag).Name); ok || err != nil {
		return host, ok, err
	}
	name, mark := NewVeth(tag).Name, NamedVeth("", tag)
	links, err := All()
	for _, other := range links {
		if IsOwn(other) && OriginalName(other) == name || isMarked(other, mark) {
			return Identify(other), true, nil
		}
	}
	return host, false, err
}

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

// Attributes returns what a new link needs to bear its mark.
func Attributes(host ledger.HostLink, mtu int) (attrs netlink.LinkAttrs, err error) {
	attrs = netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = host.Name, mtu
	attrs.HardwareAddr, err = net.ParseMAC(host.MAC)
	return attrs, err
}

// Create adds a link. One of Cleat's that has its name, and so its attachment,
// has lost its record and makes way. Calico's names are a pod's, and say no such thing.
func Create(added netlink.Link) error {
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
	return mark(added)
}

// mark sets the alias, which the kernel does not take at creation.
func mark(added netlink.Link) error {
	alias, name := aliasPrefix+macOf(added), added.Attrs().Name
	if bearsMark(added) && (strings.HasPrefix(name, vethPrefix) || strings.HasPrefix(name, ifbPrefix)) {
		alias += " " + name
	}
	if err := netlink.LinkSetAlias(added, alias); err != nil {
		return fmt.Errorf("mark link %s: %w", name, err)
	}
	return nil
}
