package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	rawlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Census is who is behind each of the host's links. It judges addresses that no
// record speaks for.
type Census struct {
	// holders has the links behind which each address was seen.
	holders map[netip.Addr][]string
	// strangers has, for each bridge, a port whose address is unknown.
	strangers map[string]string
	bridgeOf  map[string]string
	visited   func() []visit
}

// TakeCensus looks at the host's links and routes, and behind every veth.
func TakeCensus(recorded []ledger.Veth) (*Census, error) {
	var links []netlink.Link
	// The veth of a namespace that has ended stays listed for a moment, and nothing can be seen behind it.
	err := await("the links of ended containers did not go", patience, func() (settled bool, err error) {
		if links, err = kernel.Dump(netlink.LinkList); err != nil {
			return false, fmt.Errorf("list links: %w", err)
		}
		return !slices.ContainsFunc(links, func(l netlink.Link) bool { return ending(l, links) }), nil
	})
	if links == nil {
		return nil, err
	}
	routes, err := hostRoutes()
	if err != nil {
		return nil, err
	}
	census := &Census{holders: map[netip.Addr][]string{}, strangers: map[string]string{}, bridgeOf: map[string]string{}, visited: sync.OnceValue(visitNamespaces)}
	names, veths := map[int]string{}, map[string]ledger.Veth{}
	for _, link := range links {
		names[link.Attrs().Index] = link.Attrs().Name
	}
	for _, veth := range recorded {
		veths[veth.Host.Name] = veth
	}
	for _, route := range routes {
		if dst := kernel.Prefix(route.Dst); dst.IsSingleIP() {
			census.note(dst.Addr(), names[route.LinkIndex])
		}
	}
	for _, link := range links {
		attrs := link.Attrs()
		veth, accounted := veths[attrs.Name]
		if accounted = accounted && isMarked(link, veth.Host); accounted {
			for _, address := range veth.Addresses {
				census.note(address.Addr(), attrs.Name)
			}
		} else if link.Type() == "veth" && attrs.NetNsID >= 0 {
			for addr, index := range census.addressesIn(attrs.NetNsID) {
				census.note(addr, attrs.Name)
				accounted = accounted || index == attrs.ParentIndex && addr.IsGlobalUnicast()
			}
		}
		if census.bridgeOf[attrs.Name] = names[attrs.MasterIndex]; !accounted && attrs.MasterIndex != 0 && !isVLANGateway(link) {
			census.strangers[names[attrs.MasterIndex]] = attrs.Name
		}
	}
	return census, nil
}

func (c *Census) note(addr netip.Addr, link string) {
	if !slices.Contains(c.holders[addr], link) {
		c.holders[addr] = append(c.holders[addr], link)
	}
}

// ending reports whether a link is a veth whose other end is neither here nor in a living namespace.
func ending(link netlink.Link, all []netlink.Link) bool {
	attrs := link.Attrs()
	if link.Type() != "veth" {
		return false
	} else if attrs.NetNsID >= 0 {
		known, err := kernel.NamespaceID(attrs.NetNsID).Known()
		return err == nil && !known
	}
	return !slices.ContainsFunc(all, func(peer netlink.Link) bool {
		return peer != link && peer.Attrs().Index == attrs.ParentIndex && peer.Attrs().ParentIndex == attrs.Index
	})
}

// addressesIn returns the link index of each address in another namespace, or
// nothing if it cannot be seen.
func (c *Census) addressesIn(namespaceID int) map[netip.Addr]int {
	// A kernel without strict checks refuses them here. It would ignore the ID, and list the host's.
	conn, err := rawlink.Dial(unix.NETLINK_ROUTE, &rawlink.Config{Strict: true})
	if err == nil {
		defer conn.Close()
	}
	if err != nil || kernel.PeerAddresses.Withheld() {
		for _, seen := range c.visited() {
			if int(seen.id) == namespaceID {
				return seen.addresses
			}
		}
		return nil
	}
	target, _ := rawlink.MarshalAttributes([]rawlink.Attribute{
		{Type: unix.IFA_TARGET_NETNSID, Data: binary.NativeEndian.AppendUint32(nil, uint32(namespaceID))},
	})
	answers, err := conn.Execute(rawlink.Message{
		Header: rawlink.Header{Type: unix.RTM_GETADDR, Flags: rawlink.Request | rawlink.Dump},
		Data:   append(make([]byte, unix.SizeofIfAddrmsg), target...),
	})
	found := map[netip.Addr]int{}
	for _, answer := range answers {
		attributes, decodeErr := rawlink.UnmarshalAttributes(answer.Data[unix.SizeofIfAddrmsg:])
		if err = errors.Join(err, decodeErr); err != nil || answer.Header.Flags&rawlink.DumpInterrupted != 0 {
			return nil
		}
		for _, attribute := range attributes {
			if slices.Contains([]uint16{unix.IFA_ADDRESS, unix.IFA_LOCAL}, attribute.Type) {
				found[kernel.Addr(attribute.Data)] = int(binary.NativeEndian.Uint32(answer.Data[4:]))
			}
		}
	}
	return found
}

// Holder returns the link behind which a container has the address, or else its namespace.
func (c *Census) Holder(addr netip.Addr) (place string, held bool) {
	places := c.holders[addr]
	if len(places) == 0 {
		places = c.namespacesWith(addr)
	}
	return append(places, "")[0], len(places) > 0
}

// Crowded reports whether several containers have the address, as they may on different networks.
func (c *Census) Crowded(addr netip.Addr) bool {
	return len(c.holders[addr]) > 1 || len(c.namespacesWith(addr)) > 1
}

func (c *Census) namespacesWith(addr netip.Addr) (paths []string) {
	for _, seen := range c.visited() {
		if _, has := seen.addresses[addr]; has {
			paths = append(paths, seen.path)
		}
	}
	return paths
}

// Vacant reports whether provably nobody has the address, and says how it knows or why it cannot.
func (c *Census) Vacant(addr netip.Addr, network ledger.Store) (vacant bool, evidence string) {
	if link, held := c.Holder(addr); held {
		return false, fmt.Sprintf("%s is in use at %s", addr, link)
	}
	if port, found := c.strangers[network.Bridge]; found {
		return false, fmt.Sprintf("%s may be behind %s, a port of bridge %s whose address is unknown", addr, port, network.Bridge)
	} else if network.Bridge != "" {
		return true, fmt.Sprintf("every port of bridge %s has another address than %s, which has no route of its own", network.Bridge, addr)
	} else if network.Routed {
		return true, fmt.Sprintf("the network is routed, and %s has no route", addr)
	}
	return false, fmt.Sprintf("the host cannot see who has %s, since the network is neither bridged nor routed", addr)
}

// NetworkOf tells from the host's routes how it would see the holder of an address.
func NetworkOf(addr netip.Addr) ledger.Store {
	switch link := Toward(addr); {
	case link == nil:
		return ledger.Store{Routed: true}
	case link.Type() == "bridge":
		return ledger.Store{Bridge: link.Attrs().Name}
	default:
		return ledger.Store{}
	}
}
