package link

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// ContainerLink is the host's end of a veth whose other end is in another namespace.
type ContainerLink struct {
	Name    string
	Index   int
	Bridged bool

	namespaceID, peerIndex int
	scan                   *AddressScan
}

// ContainerLinks lists the host's ends of all veths that lead into other namespaces.
func ContainerLinks() (found []ContainerLink, _ error) {
	links, err := All()
	if err != nil {
		return nil, err
	}
	scan := &AddressScan{namespaces: sync.OnceValue(scanNamespaces)}
	for _, link := range links {
		if attrs := link.Attrs(); link.Type() == "veth" && attrs.NetNsID >= 0 {
			bridged := attrs.MasterIndex != 0 && slices.ContainsFunc(links, func(master netlink.Link) bool {
				return master.Attrs().Index == attrs.MasterIndex && master.Type() == "bridge"
			})
			found = append(found, ContainerLink{attrs.Name, attrs.Index, bridged, attrs.NetNsID, attrs.ParentIndex, scan})
		}
	}
	return found, nil
}

// RoutedAddresses returns the single addresses that the host routes straight to each link, sorted, by the link's index.
func RoutedAddresses() (map[int][]netip.Addr, error) {
	routes, err := listMainRoutes(netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	all := map[int][]netip.Addr{}
	for _, route := range routes {
		if to := kernel.Prefix(route.Dst); route.Gw == nil && to.IsSingleIP() && !slices.Contains(all[route.LinkIndex], to.Addr()) {
			all[route.LinkIndex] = append(all[route.LinkIndex], to.Addr())
		}
	}
	for _, addresses := range all {
		slices.SortFunc(addresses, netip.Addr.Compare)
	}
	return all, nil
}

// PeerAddresses returns the current global addresses of the container's end, sorted.
func (l ContainerLink) PeerAddresses() (addresses []netip.Addr) {
	for addr, index := range l.scan.addressesIn(l.namespaceID) {
		if index == l.peerIndex && addr.IsGlobalUnicast() {
			addresses = append(addresses, addr)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return addresses
}

// PeerMAC returns the current MAC address of the container's end, or nil if it cannot be read.
func (l ContainerLink) PeerMAC() net.HardwareAddr {
	attributes, _ := linkAttributes(l.peerIndex, nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(l.namespaceID))))
	return net.HardwareAddr(attributes.At(unix.IFLA_ADDRESS))
}
