package link

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	// A mark is a MAC address by which Cleat recognises a link as its own. The first byte is high because a bridge takes
	// the lowest address of its ports, and must not take this one.
	markByte = 0xfe
	markText = "fe:"
	// A second fixed byte is needed, since one in 64 of the kernel's random addresses also starts with markByte.
	secondMarkByte = 0xc1
	// The link's alias repeats its mark, and its name if that is derived from a tag, in case somebody changes either.
	// A veth's alias then lists the container's addresses, which a virtual machine behind it would hide.
	aliasPrefix = "cleat "
	// maxAlias is the kernel's IFALIASZ, less the final zero.
	maxAlias = 255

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

// NewVeth returns the name and a new mark for the host's end of an attachment's veth.
func NewVeth(tag ledger.Tag) ledger.HostLink { return marked(vethPrefix, tag) }

// NamedVeth is NewVeth for a link whose name does not contain its tag. The mark contains the tag instead, so that
// RecoverVeth can find the link.
func NamedVeth(name string, tag ledger.Tag) ledger.HostLink {
	mark, _ := hex.DecodeString(string(tag[:10])) // A tag is hex.
	return ledger.HostLink{Name: name, MAC: append(net.HardwareAddr{markByte}, mark...).String()}
}

// NewIFB returns the name and a new mark for the ifb that queues an attachment's egress traffic.
func NewIFB(tag ledger.Tag) ledger.HostLink { return marked(ifbPrefix, tag) }

// IsMark reports whether a MAC address may be one that NewVeth or NamedVeth has chosen.
func IsMark(mac string) bool { return strings.HasPrefix(mac, markText) }

// IsOwn reports whether Cleat made a link, going by its alias.
func IsOwn(found netlink.Link) bool { return strings.HasPrefix(found.Attrs().Alias, aliasPrefix) }

func isForeign(found netlink.Link) bool { return !IsOwn(found) }

// hasMark is like IsOwn, but also true for a link that is too new to have its alias. Such a link has its marked
// MAC address from the start.
func hasMark(found netlink.Link) bool {
	return bytes.HasPrefix(found.Attrs().HardwareAddr, []byte{markByte, secondMarkByte}) || IsOwn(found)
}

func isMarked(found netlink.Link, host ledger.HostLink) bool {
	return hasOwnMark(found, host) || macOf(found) == host.MAC && (host.Index == 0 || host.Index == found.Attrs().Index)
}

// hasOwnMark reports whether Cleat made the link with the mark of host, whatever its name is now.
func hasOwnMark(found netlink.Link, host ledger.HostLink) bool {
	mark := markOf(found)
	return mark != "" && mark == host.MAC
}

// markOf returns the mark of a link that Cleat made, or "". Without the alias, only a veth's or an ifb's address counts,
// since a bridge or a VLAN link may merely have inherited a veth's address.
func markOf(found netlink.Link) string {
	if mark, _ := parseAlias(found); mark != "" {
		return mark
	} else if hasMark(found) && (found.Type() == "veth" || found.Type() == "ifb") {
		return macOf(found)
	}
	return ""
}

// parseAlias returns the mark and the original name in a link's alias. Both are empty for a foreign link, and the name is
// empty unless it was derived from a tag.
func parseAlias(found netlink.Link) (mark, name string) {
	text, own := strings.CutPrefix(found.Attrs().Alias, aliasPrefix)
	if !own {
		return "", ""
	}
	mark, rest, _ := strings.Cut(text, " ")
	if !IsMark(mark) {
		return text, ""
	} else if name, _, _ = strings.Cut(rest, " "); !isTagName(name) {
		return mark, ""
	}
	return mark, name
}

func isTagName(name string) bool {
	return strings.HasPrefix(name, vethPrefix) || strings.HasPrefix(name, ifbPrefix)
}

// aliasAddresses returns the addresses that were given to the container behind one of Cleat's veths, as far as its alias says.
func aliasAddresses(found netlink.Link) (addresses []netip.Addr) {
	for word := range strings.FieldsSeq(found.Attrs().Alias) {
		if addr, err := netip.ParseAddr(word); err == nil && IsOwn(found) {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

// OriginalName returns the name that NewVeth or NewIFB gave a link. For any other link it returns the current name.
func OriginalName(found netlink.Link) string {
	_, name := parseAlias(found)
	return cmp.Or(name, found.Attrs().Name)
}

// Identify returns a link's current name and index, with its mark, or with its MAC address if it has no mark.
func Identify(found netlink.Link) ledger.HostLink {
	mark, _ := parseAlias(found)
	return ledger.HostLink{Name: found.Attrs().Name, MAC: cmp.Or(mark, macOf(found)), Index: found.Attrs().Index}
}

// mark sets a new link's alias, which the kernel does not accept at creation.
func mark(added netlink.Link, addresses ...netip.Prefix) error {
	alias, name := aliasPrefix+macOf(added), added.Attrs().Name
	if hasMark(added) && isTagName(name) {
		alias += " " + name
	}
	for _, address := range addresses {
		if longer := alias + " " + address.Addr().String(); len(longer) <= maxAlias {
			alias = longer
		}
	}
	if err := netlink.LinkSetAlias(added, alias); err != nil {
		return fmt.Errorf("mark link %s: %w", name, err)
	}
	return nil
}

// Recover finds a link by name alone, for when its record is lost. ok is false unless the link is Cleat's.
func Recover(name string) (host ledger.HostLink, ok bool, err error) {
	found, err := byName(name)
	if found == nil {
		return host, false, err
	}
	return Identify(found), hasMark(found), nil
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

// GivenAddresses returns the addresses that the alias of a veth lists for its container.
func GivenAddresses(host ledger.HostLink) []netip.Addr {
	if found, _ := Find(host); found != nil {
		return aliasAddresses(found)
	}
	return nil
}

// Owned is a link that Cleat made.
type Owned struct {
	ledger.HostLink
	Kind string
	// Gateway is set for either end of a VLAN's gateway.
	Gateway bool
	// ForeignPorts are the ports of a bridge, or of a gateway's bridge, that are not Cleat's.
	ForeignPorts []string
}

// Remove deletes the link, or takes it out of use if the kernel would keep it.
func (o Owned) Remove() error {
	if found, err := Find(o.HostLink); err != nil {
		return err
	} else if found != nil && IsTunnel(found) {
		return removeTunnel(found)
	}
	return Delete(o.HostLink)
}

// ListOwned lists Cleat's links, going by their aliases alone. Bridges come last.
func ListOwned() (owned []Owned, err error) {
	links, err := All()
	if err != nil {
		return nil, err
	}
	var bridges []Owned
	for _, found := range links {
		one := Owned{HostLink: Identify(found), Kind: found.Type(), Gateway: isVLANGateway(found)}
		if IsOwn(found) && one.Kind == "bridge" {
			one.ForeignPorts = foreignPortsOf(links, one.Name)
			bridges = append(bridges, one)
		} else if IsOwn(found) {
			if one.Gateway {
				one.ForeignPorts = foreignPortsOf(links, bridgeOfGateway(found, links))
			}
			owned = append(owned, one)
		}
	}
	return append(owned, bridges...), nil
}
