package ledger

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni"
)

// SublinkKind says how a sublink is made.
type SublinkKind string

// The kinds. The first four have the kernel's own names.
const (
	Macvlan    SublinkKind = "macvlan"
	IPVlan     SublinkKind = "ipvlan"
	VLAN       SublinkKind = "vlan"
	Dummy      SublinkKind = "dummy"
	Tap        SublinkKind = "tap"
	HostDevice SublinkKind = "host-device"
)

// Sublink is a container's interface that has no end on the host.
type Sublink struct {
	Kind SublinkKind `json:"kind"`
	// Mark has the name that the link is created with, and the text of its alias.
	Mark HostLink `json:"mark"`
	// Master is the link that it rests on, or the bridge that a tap joins. InContainer says where that is.
	Master         string     `json:"master"`
	InContainer    bool       `json:"inContainer,omitempty"`
	Mode           string     `json:"mode,omitempty"`
	MTU            int        `json:"mtu,omitempty"`
	BroadcastQueue uint32     `json:"broadcastQueue,omitempty"`
	VLAN           int        `json:"vlan,omitempty"`
	Tap            TapOptions `json:"tap,omitzero"`
	Device         *Device    `json:"device,omitempty"`
	Inside
}

// TapOptions say who may open a tap, and how.
type TapOptions struct {
	MultiQueue bool    `json:"multiQueue,omitempty"`
	Owner      *uint32 `json:"owner,omitempty"`
	Group      *uint32 `json:"group,omitempty"`
	// Label is the SELinux context of the process that makes it.
	Label string `json:"label,omitempty"`
}

// Device is a link of the host's as it was before it was moved into a container.
type Device struct {
	Name  string `json:"name"`
	Index int    `json:"index"`
	Alias string `json:"alias,omitempty"`
	// Bus is its address on its bus, where the kernel tells that.
	Bus string `json:"bus,omitempty"`
	// Physical says that the kernel gives it back when a namespace ends, and does not delete it.
	Physical bool         `json:"physical,omitempty"`
	Up       bool         `json:"up,omitempty"`
	Settings LinkSettings `json:"settings"`
	// Master is the bridge or bond that it was in.
	Master    string         `json:"master,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
	Routes    []Route        `json:"routes,omitempty"`
}

// Route is one of a link's routes, as the kernel had it or is to have it.
type Route struct {
	cni.Route
	Source   netip.Addr `json:"source,omitzero"`
	OnLink   bool       `json:"onLink,omitempty"`
	Protocol int        `json:"protocol,omitempty"`
}

// InMainTable is true too for a route that names no table.
func (r Route) InMainTable() bool { return r.Table == nil || *r.Table == unix.RT_TABLE_MAIN }

// SourceRouting gives each address of a container's interface a routing table of its own.
type SourceRouting struct {
	// Index is the interface's.
	Index int          `json:"index"`
	Rules []SourceRule `json:"rules"`
	// Added are the routes that take the place of Removed.
	Added   []Route `json:"added,omitempty"`
	Removed []Route `json:"removed,omitempty"`
}

// SourceRule sends an address's packets to a table.
type SourceRule struct {
	From  netip.Addr `json:"from"`
	Table int        `json:"table"`
}

// VRF puts a container's interface in a routing domain, which other interfaces may share.
type VRF struct {
	Name  string `json:"name"`
	Table int    `json:"table"`
	// Index is the interface's.
	Index int `json:"index"`
}
