package link

import (
	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/ledger"
)

var (
	macvlanModes = map[string]netlink.MacvlanMode{
		"bridge": netlink.MACVLAN_MODE_BRIDGE, "private": netlink.MACVLAN_MODE_PRIVATE, "vepa": netlink.MACVLAN_MODE_VEPA, "passthru": netlink.MACVLAN_MODE_PASSTHRU,
	}
	ipvlanModes = map[string]netlink.IPVlanMode{"l2": netlink.IPVLAN_MODE_L2, "l3": netlink.IPVLAN_MODE_L3, "l3s": netlink.IPVLAN_MODE_L3S}
)

// sublinkKinds has all that differs between the sublinks that are created.
var sublinkKinds = map[ledger.SublinkKind]struct {
	create func(ledger.Sublink, netlink.LinkAttrs) error
	module string
	// needs says what the kernel asks of the master.
	needs string
}{
	ledger.Macvlan: {func(sub ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: macvlanModes[sub.Mode], BCQueueLen: sub.BroadcastQueue})
	}, "macvlan", "an Ethernet link that is in no bridge or bond and has no ipvlan, and in passthru mode no other macvlan"},
	ledger.IPVlan: {func(sub ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.IPVlan{LinkAttrs: attrs, Mode: ipvlanModes[sub.Mode]})
	}, "ipvlan", "an Ethernet link that is in no bridge or bond and has no macvlan"},
	ledger.VLAN: {func(sub ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.Vlan{LinkAttrs: attrs, VlanId: sub.VLAN})
	}, "8021q", "an Ethernet link that has no other interface in that VLAN"},
	ledger.Dummy: {func(_ ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.Dummy{LinkAttrs: attrs})
	}, "dummy", ""},
	ledger.Tap: {createTap, "tun", ""},
}

// TypeOf returns the type that the kernel reports for a kind, or "" if that may be any.
func TypeOf(kind ledger.SublinkKind) string {
	switch kind {
	case ledger.Tap:
		return "tuntap"
	case ledger.HostDevice:
		return ""
	default:
		return string(kind)
	}
}
