package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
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
	// holders has the link behind which each address was seen.
	holders map[netip.Addr]string
	// strangers has, for each bridge, a port whose address is unknown.
	strangers map[string]string
	visited   func() map[kernel.NamespaceID]map[netip.Addr]int
}

// TakeCensus looks at the host's links and routes, and behind every veth.
func TakeCensus(recorded []ledger.Veth) (*Census, error) {
	var links []netlink.Link
	// The veth of a namespace that has ended stays listed for a moment, and nothing can be seen behind it.
	err := await("the links of ended containers did not go", func() (settled bool, err error) {
		if links, err = kernel.Dump(netlink.LinkList); err != nil {
			return false, fmt.Errorf("list links: %w", err)
		}
		return !slices.ContainsFunc(links, func(l netlink.Link) bool { return ending(l, links) }), nil
	})
	if links == nil {
		return nil, err
	}
	routes, err := allRoutes()
	if err != nil {
		return nil, err
	}
	census := &Census{holders: map[netip.Addr]string{}, strangers: map[string]string{}, visited: sync.OnceValue(visitNamespaces)}
	names, veths := map[int]string{}, map[string]ledger.Veth{}
	for _, link := range links {
		names[link.Attrs().Index] = link.Attrs().Name
	}
	for _, veth := range recorded {
		veths[veth.Host.Name] = veth
	}
	for _, route := range routes {
		if dst := kernel.Prefix(route.Dst); dst.IsSingleIP() {
			census.holders[dst.Addr()] = names[route.LinkIndex]
		}
	}
	for _, link := range links {
		attrs := link.Attrs()
		veth, accounted := veths[attrs.Name]
		if accounted = accounted && isMarked(link, veth.Host); accounted {
			for _, address := range veth.Addresses {
				census.holders[address.Addr()] = attrs.Name
			}
		} else if link.Type() == "veth" && attrs.NetNsID >= 0 {
			for addr, index := range census.addressesIn(attrs.NetNsID) {
				census.holders[addr] = attrs.Name
				accounted = accounted || index == attrs.ParentIndex && addr.IsGlobalUnicast()
			}
		}
		if !accounted && attrs.MasterIndex != 0 {
			census.strangers[names[attrs.MasterIndex]] = attrs.Name
		}
	}
	return census, nil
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
		return c.visited()[kernel.NamespaceID(namespaceID)]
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

// visitNamespaces is for a kernel that cannot list another namespace's addresses.
// It enters each that is pinned where runtimes pin them, or that holds a process.
func visitNamespaces() map[kernel.NamespaceID]map[netip.Addr]int {
	all := map[kernel.NamespaceID]map[netip.Addr]int{}
	for _, pattern := range []string{"/run/netns/*", "/run/docker/netns/*", "/proc/[0-9]*/ns/net"} {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			ns, err := kernel.OpenNamespace(path)
			if err != nil {
				continue
			}
			if id, err := ns.ID(); err == nil && id != kernel.NoID && all[id] == nil {
				all[id] = map[netip.Addr]int{}
				_ = ns.Do(func() error {
					addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
					for _, address := range addresses {
						all[id][kernel.Addr(address.IP)] = address.LinkIndex
					}
					return err
				})
			}
			ns.Close()
		}
	}
	return all
}

// Holder returns the link behind which a container has the address, if one was seen to.
func (c *Census) Holder(addr netip.Addr) (link string, held bool) {
	link, held = c.holders[addr]
	return link, held
}

// Vacant reports whether provably nobody has the address, and says how it knows or why it cannot.
func (c *Census) Vacant(addr netip.Addr, network ledger.Store) (vacant bool, evidence string) {
	if link, held := c.holders[addr]; held {
		return false, fmt.Sprintf("%s is in use behind %s", addr, link)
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
