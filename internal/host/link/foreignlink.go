package link

import (
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// DeleteForeignLink deletes the interface that another plugin made for a container. The interface must have this MAC
// address or one of these IP addresses, because a stale namespace path can lead to any container.
func DeleteForeignLink(ns *kernel.Namespace, ifName, mac string, addresses []netip.Addr) error {
	outer, _, _ := Peer(ns, ifName)
	return ns.Do(func() error {
		inner, err := byName(ifName)
		if inner == nil || IsOwn(inner) || outer != nil && IsOwn(outer) {
			return err
		}
		switch inner.Type() {
		case "macvlan", "dummy", "tuntap":
		case "ipvlan", "vlan":
			mac = "" // It shares its master's MAC address, which therefore proves nothing.
		default:
			if outer == nil {
				return nil
			}
		}
		if identified, err := hasAny(inner, mac, addresses); !identified {
			return err
		}
		return Delete(Identify(inner))
	})
}

// DeleteReferenceVeth deletes a veth of the reference plugins, if it still has the random name and MAC
// address that they gave it.
func DeleteReferenceVeth(name, mac string) error {
	found, err := byName(name)
	if found == nil || found.Type() != "veth" || !strings.HasPrefix(name, vethPrefix) ||
		hasMark(found) || !strings.EqualFold(mac, macOf(found)) {
		return err
	}
	return Delete(Identify(found))
}
