package link

import (
	"encoding/binary"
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
	census                 *AddressScan
}

// ContainerLinks lists them all.
func ContainerLinks() (found []ContainerLink, _ error) {
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list links: %w", err)
	}
	census := &AddressScan{visited: sync.OnceValue(visitNamespaces)}
	for _, link := range links {
		if attrs := link.Attrs(); link.Type() == "veth" && attrs.NetNsID >= 0 {
			bridged := attrs.MasterIndex != 0 && slices.ContainsFunc(links, func(master netlink.Link) bool {
				return master.Attrs().Index == attrs.MasterIndex && master.Type() == "bridge"
			})
			found = append(found, ContainerLink{attrs.Name, attrs.Index, bridged, attrs.NetNsID, attrs.ParentIndex, census})
		}
	}
	return found, nil
}

// PeerAddresses returns the global addresses that its other end has now, in order.
func (l ContainerLink) PeerAddresses() (addresses []netip.Addr) {
	for addr, index := range l.census.addressesIn(l.namespaceID) {
		if index == l.peerIndex && addr.IsGlobalUnicast() {
			addresses = append(addresses, addr)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return addresses
}

// PeerMAC returns the address that its other end has now, or nil if that cannot be seen.
func (l ContainerLink) PeerMAC() net.HardwareAddr {
	request, header := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK), nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(l.peerIndex)
	request.AddData(header)
	request.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, binary.NativeEndian.AppendUint32(nil, uint32(l.namespaceID))))
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil || len(answers) == 0 {
		return nil
	}
	return net.HardwareAddr(kernel.Attributes(answers[0][unix.SizeofIfInfomsg:]).At(unix.IFLA_ADDRESS))
}
