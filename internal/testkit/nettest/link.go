package nettest

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// The tests boot thousands of hosts, so their links are set up through netlink and not by starting ip.
// The functions of this file run inside Do.

func raiseLoopback() error {
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}})
}

// skipDAD turns duplicate address detection off for a link, or with "default" for the links that come later.
func skipDAD(link string) error {
	return os.WriteFile("/proc/sys/net/ipv6/conf/"+link+"/accept_dad", []byte("0"), 0)
}

// addVeth makes a veth pair whose other end is eth0 in another namespace.
func addVeth(name string, peer *Namespace) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = "eth0", netlink.NsFd(peer.net.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return nil, fmt.Errorf("make veth %s: %w", name, err)
	}
	return veth, nil
}

// configureLink gives a link an address in a /24 and one in a /64, brings it up, and adds a default route through each gateway.
func configureLink(name, v4, v6 string, gateways ...string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("look up %s: %w", name, err)
	}
	err = errors.Join(skipDAD(name),
		// With this broadcast address the library sets none, which is what ip does.
		netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(v4), Mask: net.CIDRMask(24, 32)}, Broadcast: net.IPv4zero}),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(v6), Mask: net.CIDRMask(64, 128)}, Flags: unix.IFA_F_NODAD}),
		netlink.LinkSetUp(link))
	for _, gateway := range gateways {
		err = errors.Join(err, netlink.RouteAdd(&netlink.Route{Gw: netip.MustParseAddr(gateway).AsSlice()}))
	}
	if err != nil {
		return fmt.Errorf("configure %s: %w", name, err)
	}
	return nil
}

// hasLinkLocal reports whether a link, or with nil any link, has an IPv6 link-local address that is ready for use.
func hasLinkLocal(link netlink.Link) bool {
	addresses, _ := netlink.AddrList(link, netlink.FAMILY_V6) // The callers poll, so an interrupted list is tried again.
	return slices.ContainsFunc(addresses, func(a netlink.Addr) bool {
		return a.IP.IsLinkLocalUnicast() && a.Flags&unix.IFA_F_TENTATIVE == 0
	})
}

// hasTCXProgram reports whether a link has an eBPF program on its ingress, which no installed tool lists.
func hasTCXProgram(link netlink.Link) bool {
	// This is the part of union bpf_attr for BPF_PROG_QUERY. A kernel with no tcx leaves the count at zero.
	const count = 6
	query := [16]uint32{uint32(link.Attrs().Index), unix.BPF_TCX_INGRESS}
	_, _, _ = unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_QUERY, uintptr(unsafe.Pointer(&query)), unsafe.Sizeof(query))
	return query[count] > 0
}

// linkFacts lists the links, those that have a tcx program, and their addresses of global scope.
func linkFacts() (facts []string, err error) {
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the links: %w", err)
	}
	names := map[int]string{}
	for _, link := range links {
		names[link.Attrs().Index] = link.Attrs().Name
		facts = append(facts, "link "+link.Attrs().Name)
		if hasTCXProgram(link) {
			facts = append(facts, "tcx "+link.Attrs().Name)
		}
	}
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the addresses: %w", err)
	}
	for _, address := range addresses {
		if address.Scope == unix.RT_SCOPE_UNIVERSE {
			facts = append(facts, fmt.Sprint("address ", names[address.LinkIndex], " ", address.IPNet))
		}
	}
	return facts, nil
}
