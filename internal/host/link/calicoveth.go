package link

import (
	"crypto/sha1"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// CalicoName returns the name that Calico gives the host's end of a container's veth.
func CalicoName(key ledger.Key, pod ledger.Pod) string {
	if pod.Namespace != "" && pod.Name != "" {
		return fmt.Sprintf("cali%x", sha1.Sum([]byte(pod.Namespace+"."+pod.Name)))[:15]
	}
	return "cali" + key.ContainerID[:min(11, len(key.ContainerID))]
}

// ContainerAt returns the veth by which the host routes an address to a container, or nil.
func ContainerAt(addr netip.Addr) netlink.Link {
	if found := Toward(addr); found != nil && leadsToContainer(found) && !peerIsGone(found) {
		return found
	}
	return nil
}

// DeleteCalicoPeer deletes the veth that Calico's own plugin has made for the container in a namespace. A stale path can
// lead to any container, so the host's end must be named after this one.
func DeleteCalicoPeer(ns *kernel.Namespace, key ledger.Key, pod ledger.Pod) error {
	outer, _, _ := Peer(ns, key.IfName)
	return deleteIfCalicos(outer, CalicoName(key, pod))
}

// DeleteCalicoVeth is DeleteCalicoPeer for the container that has an address. Every sandbox of a pod has the same name.
func DeleteCalicoVeth(addr netip.Addr, key ledger.Key, pod ledger.Pod) error {
	return deleteIfCalicos(ContainerAt(addr), CalicoName(key, pod))
}

func deleteIfCalicos(found netlink.Link, name string) error {
	if found == nil || found.Attrs().Name != name || IsOwn(found) {
		return nil
	}
	return Delete(Identify(found))
}
