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

// AddressScan says which addresses are in use behind each of the host's links. It is the evidence for
// addresses that are in no record.
type AddressScan struct {
	// Tagged lists Cleat's links that are in none of the records given to ScanAddresses.
	Tagged []Tagged

	// holders has, for each address, the names of the links behind which it was seen.
	holders map[netip.Addr][]string
	// remote has those of the holders that only lead to a gateway, as the route to an address on another node does.
	remote map[netip.Addr]string
	// unknown has the ports whose container's address is unknown, by bridge. Routed veths are under the empty name.
	unknown map[string]map[string]netlink.Link
	links   map[string]netlink.Link
	// bridgeOf has each port's bridge.
	bridgeOf   map[string]string
	routes     RouteCache
	namespaces func() []namespaceContents
	inside     func() map[netip.Addr][]namespaceContents
	sublinks   func() map[string]namespaceContents
}

// Tagged is a veth or an ifb whose name or mark contains the start of its attachment's tag.
type Tagged struct {
	ledger.HostLink
	// Prefix is the start of the tag. It has the same length for every such link.
	Prefix string
	IFB    bool
	// Addresses are those on the container's end of a veth, and those in its alias.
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

// ScanAddresses reads the host's links and routes, and the addresses at the far end of every veth that is not recorded.
func ScanAddresses(recorded []ledger.Veth) (*AddressScan, error) {
	var links []netlink.Link
	// A veth stays listed for a moment after its namespace has ended, and would count as a port with an unknown address.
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
		bridgeOf: map[string]string{}, remote: map[netip.Addr]string{}, namespaces: sync.OnceValue(scanNamespaces),
	}
	scan.inside = sync.OnceValue(func() map[netip.Addr][]namespaceContents {
		return byAddress(append(scan.unpinned(), scan.namespaces()...))
	})
	scan.sublinks = sync.OnceValue(func() map[string]namespaceContents { return byAlias(scan.namespaces()) })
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
			name := names[route.LinkIndex]
			scan.note(dst.Addr(), name)
			if via := scan.links[name]; len(route.MultiPath) > 0 || route.Gw != nil && via != nil && !leadsToContainer(via) {
				scan.remote[dst.Addr()] = name
			}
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

// ScanInUse returns a test of whether an address is in use on this host. If the scan fails, every address counts as in use.
func ScanInUse() (inUse func(netip.Addr) bool) {
	scan, err := ScanAddresses(nil)
	return func(addr netip.Addr) bool { return err != nil || len(scan.Places(addr)) > 0 }
}

// ScanInUseHere is ScanInUse for a network in which the host also has routes to single addresses on other nodes.
func ScanInUseHere() (inUse func(netip.Addr) bool) {
	scan, err := ScanAddresses(nil)
	return func(addr netip.Addr) bool {
		return err != nil || len(scan.inside()[addr]) > 0 || slices.ContainsFunc(scan.holders[addr], func(name string) bool {
			remote, found := scan.remote[addr]
			return !found || name != remote
		})
	}
}

// identify notes the addresses behind a link, and reports whether they include an address of the link's own peer.
func (c *AddressScan) identify(link netlink.Link, recorded map[string]ledger.Veth) bool {
	attrs := link.Attrs()
	if veth, found := recorded[markOf(link)]; found {
		for _, address := range veth.Addresses {
			c.note(address.Addr(), attrs.Name)
		}
		return true
	}
	own := aliasAddresses(link)
	for _, addr := range own {
		c.note(addr, attrs.Name)
	}
	if link.Type() == "veth" && attrs.NetNsID >= 0 {
		for addr, index := range c.addressesIn(attrs.NetNsID) {
			if c.note(addr, attrs.Name); index == attrs.ParentIndex && addr.IsGlobalUnicast() && !slices.Contains(own, addr) {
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

// leadsToContainer reports whether a link is a container's veth. It goes by the names that plugins give, since the host
// may have other veths for its own use.
func leadsToContainer(link netlink.Link) bool {
	name := OriginalName(link)
	return link.Type() == "veth" && (strings.HasPrefix(name, vethPrefix) && len(name) >= 12 || strings.HasPrefix(name, "cali"))
}

// unpinned reads the addresses of each namespace that has no path to enter it by, using the ID that Cleat gave it.
func (c *AddressScan) unpinned() (found []namespaceContents) {
	entered := map[kernel.NamespaceID]bool{}
	for _, seen := range c.namespaces() {
		entered[seen.id] = true
	}
	ids, _ := kernel.NamespaceIDs()
	for _, id := range ids {
		if id.Random() && !entered[id] {
			found = append(found, namespaceContents{
				path: fmt.Sprintf("the namespace with ID %d", id), id: id, addresses: c.addressesIn(int(id)),
			})
		}
	}
	return found
}

// Assign tells the scan which addresses the container behind a link was given, even if they cannot be seen there.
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

// peerIsGone reports whether a link is a veth whose other end is neither in this namespace nor in another that is alive.
// The kernel is about to delete such a link.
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

// VethAlive reports whether a veth exists and its other end is in a namespace that is alive.
func VethAlive(host ledger.HostLink) (bool, error) {
	found, err := Find(host)
	return found != nil && !peerIsGone(found), err
}

// addressesIn returns the addresses in another namespace, each with the index of its link. It returns nil if the
// namespace cannot be inspected.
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

// Places returns where an address is in use. For each container that has it, that is the name of the host's link that
// leads there, or the container's namespace if no link does.
func (c *AddressScan) Places(addr netip.Addr) []string {
	places := slices.Clone(c.holders[addr])
	for _, seen := range c.inside()[addr] {
		leadsThere := func(name string) bool { return c.links[name] != nil && c.links[name].Attrs().NetNsID == int(seen.id) }
		if !slices.ContainsFunc(c.holders[addr], leadsThere) {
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

// UnknownPort returns a port of the network whose container's address is unknown, or "" if there is none. With vethsOnly
// it ignores ports that are not containers' veths.
func (c *AddressScan) UnknownPort(network ledger.Store, vethsOnly bool) (port string) {
	for name, link := range c.unknown[network.Bridge] {
		if network.Visible() && (!vethsOnly || leadsToContainer(link)) {
			return name
		}
	}
	return ""
}

// SublinkAt returns the path of the namespace that has the sublink with this mark, or "" if none is found.
func (c *AddressScan) SublinkAt(mark ledger.HostLink) string {
	return c.sublinks()[sublinkAlias(mark)].path
}

// SublinkWithTagAt is SublinkAt for the sublink that any ADD of an attachment has made.
func (c *AddressScan) SublinkWithTagAt(tag ledger.Tag) string {
	return c.SublinkAt(ledger.HostLink{Name: NewSublink(tag).Name})
}

// NamespaceOfSublink returns the ID of the namespace at SublinkWithTagAt, if there is one.
func (c *AddressScan) NamespaceOfSublink(tag ledger.Tag) (_ kernel.NamespaceID, found bool) {
	seen, found := c.sublinks()[sublinkAlias(ledger.HostLink{Name: NewSublink(tag).Name})]
	return seen.id, found
}

// NamespacesWith returns the IDs of the namespaces in which an address was seen.
func (c *AddressScan) NamespacesWith(addr netip.Addr) (ids []kernel.NamespaceID) {
	for _, seen := range c.inside()[addr] {
		ids = append(ids, seen.id)
	}
	return ids
}

// NetworkOf uses the host's routes to tell what kind of network an address is on: routed, bridged, or one whose
// containers the host cannot see.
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

// namespaceContents is what was found in one container's namespace.
type namespaceContents struct {
	path string
	id   kernel.NamespaceID
	// addresses maps each address to the index of its link.
	addresses map[netip.Addr]int
	// aliases has the aliases of the links that Cleat made there.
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

// byAlias indexes namespaces by the alias of each of their sublinks, both with its mark and without.
func byAlias(all []namespaceContents) map[string]namespaceContents {
	index := map[string]namespaceContents{}
	for _, seen := range all {
		for _, alias := range seen.aliases {
			index[alias], index[alias[:strings.LastIndexByte(alias, ' ')+1]] = seen, seen
		}
	}
	return index
}

// scanNamespaces finds the containers that the host's links do not reveal, such as those on macvlan, and those
// behind a veth on an old kernel. It enters each namespace that a runtime has bind-mounted, or that has both a
// process and a link to the host.
func scanNamespaces() (all []namespaceContents) {
	host, err := kernel.OpenOwnNamespace()
	if err != nil {
		return nil
	}
	defer host.Close()
	own, _ := kernel.OwnIdentity()
	seen := map[kernel.Identity]bool{own: true}
	pinned, _ := filepath.Glob("/run/netns/*")
	pinnedByDocker, _ := filepath.Glob("/run/docker/netns/*")
	for _, path := range slices.Concat(pinned, pinnedByDocker, kernel.ProcessNamespaces()) {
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
