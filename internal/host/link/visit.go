package link

import (
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// visit is what one container's namespace holds.
type visit struct {
	path string
	id   kernel.NamespaceID
	// addresses has the index of each one's link.
	addresses map[netip.Addr]int
	// aliases are those of its links that Cleat made.
	aliases []string
}

func byAddress(visits []visit) map[netip.Addr][]visit {
	index := map[netip.Addr][]visit{}
	for _, seen := range visits {
		for addr := range seen.addresses {
			index[addr] = append(index[addr], seen)
		}
	}
	return index
}

// visitNamespaces finds containers that the host's links do not show, such as
// those on macvlan, and those behind a veth where the kernel will not tell. It
// enters each namespace that a runtime has pinned, or that holds a process and a link to the host.
func visitNamespaces() (visits []visit) {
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
						visits = append(visits, visit{path, id, ownAddresses(), ownAliases(links)})
					}
					return nil
				})
			}
			ns.Close()
		}
	}
	return visits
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
