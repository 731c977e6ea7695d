package link

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// AddressScan is who is behind each of the host's links. It is the evidence about addresses that no record speaks for.
type AddressScan struct {
	// Tagged are the links of Cleat's that no record was given for.
	Tagged []Tagged

	// holders has the links behind which each address was seen.
	holders map[netip.Addr][]string
	// unknown has the ports whose address is unknown, by their bridge. Those with none are routed.
	unknown map[string]map[string]netlink.Link
	links   map[string]netlink.Link
	// bridgeOf has each port's bridge.
	bridgeOf   map[string]string
	routes     RouteCache
	namespaces func() []namespaceContents
	inside     func() map[netip.Addr][]namespaceContents
}

// Tagged is a veth or an ifb whose name or mark has the start of its attachment's tag.
type Tagged struct {
	ledger.HostLink
	// Prefix is as much of the tag as every such link has.
	Prefix string
	IFB    bool
	// Addresses are those of a veth's other end.
	Addresses []netip.Addr
}

// TagPrefix returns the Prefix of an attachment's links.
func TagPrefix(tag ledger.Tag) string { return string(tag[:10]) }

func taggedAs(found netlink.Link) (Tagged, bool) {
	tagged := Tagged{HostLink: Identify(found), IFB: found.Type() == "ifb"}
	if !hasMark(found) || !tagged.IFB && found.Type() != "veth" || isVLANGateway(found) {
		return tagged, false
	}
	digits := strings.TrimPrefix(strings.TrimPrefix(OriginalName(found), vethPrefix), ifbPrefix)
	if len(digits) < 10 || strings.Trim(digits, "0123456789abcdef") != "" {
		digits = strings.ReplaceAll(strings.TrimPrefix(tagged.MAC, markText), ":", "") // It is a NamedVeth.
	}
	tagged.Prefix = fmt.Sprintf("%.10s", digits)
	return tagged, true
}

// ScanAddresses looks at the host's links and routes, and behind every veth that has no record.
func ScanAddresses(recorded []ledger.Veth) (*AddressScan, error) {
	var links []netlink.Link
	// The veth of a namespace that has ended stays listed for a moment, and nothing can be seen behind it.
	err := await("the links of ended containers did not go", settleTimeout, func() (settled bool, err error) {
		if links, err = kernel.Dump(netlink.LinkList); err != nil {
			return false, fmt.Errorf("list links: %w", err)
		}
		return !slices.ContainsFunc(links, peerIsGone), nil
	})
	if links == nil {
		return nil, err
	}
	routes, err := hostRoutes()
	if err != nil {
		return nil, err
	}
	scan := &AddressScan{
		holders: map[netip.Addr][]string{}, unknown: map[string]map[string]netlink.Link{}, links: map[string]netlink.Link{},
		bridgeOf: map[string]string{}, namespaces: sync.OnceValue(scanNamespaces),
	}
	scan.inside = sync.OnceValue(func() map[netip.Addr][]namespaceContents {
		return byAddress(append(scan.unpinned(), scan.namespaces()...))
	})
	names, veths := map[int]string{}, map[string]ledger.Veth{}
	for _, link := range links {
		names[link.Attrs().Index], scan.links[link.Attrs().Name] = link.Attrs().Name, link
	}
	for _, veth := range recorded {
		veths[veth.Host.MAC] = veth
	}
	routed := map[int]bool{}
	for _, route := range routes {
		if dst := kernel.Prefix(route.Dst); dst.IsSingleIP() {
			scan.note(dst.Addr(), names[route.LinkIndex])
			routed[route.LinkIndex] = routed[route.LinkIndex] || route.Type == unix.RTN_UNICAST && dst.Addr().IsGlobalUnicast()
		}
	}
	for _, link := range links {
		attrs := link.Attrs()
		bridge := names[attrs.MasterIndex]
		scan.bridgeOf[attrs.Name] = bridge
		if !scan.identify(link, veths) && !isVLANGateway(link) && (bridge != "" || leadsToContainer(link) && !routed[attrs.Index]) {
			if scan.unknown[bridge] == nil {
				scan.unknown[bridge] = map[string]netlink.Link{}
			}
			scan.unknown[bridge][attrs.Name] = link
		}
	}
	return scan, nil
}

// identify notes the addresses behind a link, and reports whether that of its other end is among them.
func (c *AddressScan) identify(link netlink.Link, recorded map[string]ledger.Veth) bool {
	attrs := link.Attrs()
	if veth, found := recorded[markOf(link)]; found {
		for _, address := range veth.Addresses {
			c.note(address.Addr(), attrs.Name)
		}
		return true
	}
	var own []netip.Addr
	if link.Type() == "veth" && attrs.NetNsID >= 0 {
		for addr, index := range c.addressesIn(attrs.NetNsID) {
			if c.note(addr, attrs.Name); index == attrs.ParentIndex && addr.IsGlobalUnicast() {
				own = append(own, addr)
			}
		}
	}
	if tagged, ok := taggedAs(link); ok {
		tagged.Addresses = own
		c.Tagged = append(c.Tagged, tagged)
	}
	return len(own) > 0
}

// leadsToContainer goes by the names that plugins give a veth, since a host may have others for its own use.
func leadsToContainer(link netlink.Link) bool {
	name := OriginalName(link)
	return link.Type() == "veth" && (strings.HasPrefix(name, vethPrefix) && len(name) >= 12 || strings.HasPrefix(name, "cali"))
}

// unpinned looks, by the ID that Cleat gave it, into each namespace that has no path to enter it by.
func (c *AddressScan) unpinned() (found []namespaceContents) {
	entered := map[kernel.NamespaceID]bool{}
	for _, seen := range c.namespaces() {
		entered[seen.id] = true
	}
	ids, _ := kernel.NamespaceIDs()
	for _, id := range ids {
		if id.Random() && !entered[id] {
			found = append(found, namespaceContents{path: fmt.Sprintf("the namespace with ID %d", id), id: id, addresses: c.addressesIn(int(id))})
		}
	}
	return found
}

// Assign says which addresses a container behind a link was given, whether or not it shows them.
func (c *AddressScan) Assign(link string, addresses []netip.Addr) {
	for _, addr := range addresses {
		c.note(addr, link)
		delete(c.unknown[c.bridgeOf[link]], link)
	}
}

func (c *AddressScan) note(addr netip.Addr, link string) {
	if !slices.Contains(c.holders[addr], link) {
		c.holders[addr] = append(c.holders[addr], link)
	}
}

// peerIsGone reports whether a link is a veth whose other end is neither here nor in a living namespace.
func peerIsGone(link netlink.Link) bool {
	attrs := link.Attrs()
	if link.Type() != "veth" {
		return false
	} else if attrs.NetNsID >= 0 {
		known, err := kernel.NamespaceID(attrs.NetNsID).Known()
		return err == nil && !known
	}
	peer, _ := netlink.LinkByIndex(attrs.ParentIndex)
	return peer == nil || peer.Attrs().Index == attrs.Index || peer.Attrs().ParentIndex != attrs.Index
}

// VethAlive reports whether a veth is there, with its other end in a namespace that lives.
func VethAlive(host ledger.HostLink) (bool, error) {
	found, err := Find(host)
	return found != nil && !peerIsGone(found), err
}

// addressesIn returns the link index of each address in another namespace, or
// nothing if it cannot be seen.
func (c *AddressScan) addressesIn(namespaceID int) map[netip.Addr]int {
	target := nl.NewRtAttr(unix.IFA_TARGET_NETNSID, nl.Uint32Attr(uint32(namespaceID)))
	answers, err := filteredDump(unix.RTM_GETADDR, slices.Concat(nl.NewIfAddrmsg(unix.AF_UNSPEC).Serialize(), target.Serialize()))
	if errors.Is(err, errNoFilteredDump) || kernel.PeerAddresses.Disabled() {
		for _, seen := range c.namespaces() {
			if int(seen.id) == namespaceID {
				return seen.addresses
			}
		}
		return nil
	} else if err != nil {
		return nil
	}
	found := map[netip.Addr]int{}
	for _, answer := range answers {
		header := nl.DeserializeIfAddrmsg(answer.Data)
		for kind, value := range kernel.Attributes(answer.Data[header.Len():]).All() {
			if kind == unix.IFA_ADDRESS || kind == unix.IFA_LOCAL {
				found[kernel.Addr(net.IP(value))] = int(header.Index)
			}
		}
	}
	return found
}

// Places returns where the address is in use: the link that leads to each container which has it, or else that one's namespace.
func (c *AddressScan) Places(addr netip.Addr) []string {
	places := slices.Clone(c.holders[addr])
	for _, seen := range c.inside()[addr] {
		if !slices.ContainsFunc(c.holders[addr], func(name string) bool { return c.links[name] != nil && c.links[name].Attrs().NetNsID == int(seen.id) }) {
			places = append(places, seen.path)
		}
	}
	return places
}

// InUse lists the addresses that containers on a network have.
func (c *AddressScan) InUse(network ledger.Store) (addresses []netip.Addr) {
	if !network.Visible() {
		return slices.Collect(maps.Keys(c.inside()))
	}
	for addr, links := range c.holders {
		if slices.ContainsFunc(links, func(name string) bool {
			return c.bridgeOf[name] == network.Bridge && c.links[name] != nil && c.links[name].Attrs().NetNsID >= 0
		}) {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

// UnknownPort returns a port of the network whose address is unknown, if it has one. vethsOnly passes over any that is not a container's.
func (c *AddressScan) UnknownPort(network ledger.Store, vethsOnly bool) (port string) {
	for name, link := range c.unknown[network.Bridge] {
		if network.Visible() && (!vethsOnly || leadsToContainer(link)) {
			return name
		}
	}
	return ""
}

// SublinkAt returns the path of a namespace that has the sublink, if one can be found.
func (c *AddressScan) SublinkAt(mark ledger.HostLink) string {
	for _, seen := range c.namespaces() {
		if slices.Contains(seen.aliases, sublinkAlias(mark)) {
			return seen.path
		}
	}
	return ""
}

// NetworkOf tells from the host's routes how it would see the holder of an address.
func (c *AddressScan) NetworkOf(addr netip.Addr) ledger.Store {
	switch link := c.routes.Toward(addr); {
	case link == nil:
		return ledger.Store{Routed: true}
	case link.Type() == "bridge":
		return ledger.Store{Bridge: link.Attrs().Name}
	default:
		return ledger.Store{}
	}
}

// namespaceContents is what one container's namespace holds.
type namespaceContents struct {
	path string
	id   kernel.NamespaceID
	// addresses has the index of each one's link.
	addresses map[netip.Addr]int
	// aliases are those of its links that Cleat made.
	aliases []string
}

func byAddress(all []namespaceContents) map[netip.Addr][]namespaceContents {
	index := map[netip.Addr][]namespaceContents{}
	for _, seen := range all {
		for addr := range seen.addresses {
			index[addr] = append(index[addr], seen)
		}
	}
	return index
}

// scanNamespaces finds containers that the host's links do not show, such as
// those on macvlan, and those behind a veth where the kernel will not tell. It
// enters each namespace that a runtime has pinned, or that holds a process and a link to the host.
func scanNamespaces() (all []namespaceContents) {
	host, err := kernel.OpenOwnNamespace()
	if err != nil {
		return nil
	}
	defer host.Close()
	own, _ := kernel.OwnIdentity()
	seen := map[kernel.Identity]bool{own: true}
	for _, pattern := range []string{"/run/netns/*", "/run/docker/netns/*", "/proc/[0-9]*/ns/net"} {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			ns, err := kernel.OpenNamespace(path)
			if err != nil {
				continue
			}
			if identity, err := ns.Identity(); err == nil && !seen[identity] {
				seen[identity] = true
				id, _ := ns.ID()
				_ = ns.Do(func() error {
					links, _ := kernel.Dump(netlink.LinkList) // This gives the host an ID here, if a link leads to it.
					if !strings.HasPrefix(path, "/proc/") || linkedTo(host, links) {
						all = append(all, namespaceContents{path, id, ownAddresses(), ownAliases(links)})
					}
					return nil
				})
			}
			ns.Close()
		}
	}
	return all
}

// linkedTo reports whether the calling thread's namespace has a link whose parent or peer is in host.
func linkedTo(host *kernel.Namespace, links []netlink.Link) bool {
	id, _ := host.ID()
	return id != kernel.NoID && slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().NetNsID == int(id) })
}

func ownAliases(links []netlink.Link) (aliases []string) {
	for _, found := range links {
		if IsOwn(found) {
			aliases = append(aliases, found.Attrs().Alias)
		}
	}
	return aliases
}

func ownAddresses() map[netip.Addr]int {
	found := map[netip.Addr]int{}
	addresses, _ := allAddresses()
	for _, address := range addresses {
		found[kernel.Addr(address.IP)] = address.LinkIndex
	}
	return found
}
