package ledger

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Parts are plain descriptions of what a plugin makes, in the order of making.
type Parts struct {
	File     *File     `json:"file,omitempty"`
	Leases   *Leases   `json:"leases,omitempty"`
	Delegate *Delegate `json:"delegate,omitempty"`
	Pooled   *Pooled   `json:"pooled,omitempty"`
	Assigned *Assigned `json:"assigned,omitempty"`
	DHCP     *DHCP     `json:"dhcp,omitempty"`
	Group    *Group    `json:"family,omitempty"`
	// Loopback means that the container's lo was raised.
	Loopback bool     `json:"loopback,omitempty"`
	Veth     *Veth    `json:"veth,omitempty"`
	Sublink  *Sublink `json:"sublink,omitempty"`
	Tuning   *Tuning  `json:"tuning,omitempty"`
	Limit    *Limit   `json:"limit,omitempty"`

	SourceRouting *SourceRouting `json:"sourceRouting,omitempty"`
	VRF           *VRF           `json:"vrf,omitempty"`
	// IsolatedPort is a bridge port that was cut off from the other isolated ports.
	IsolatedPort *HostLink   `json:"isolatedPort,omitempty"`
	Firewall     *Firewall   `json:"firewall,omitempty"`
	Retraction   *Retraction `json:"retraction,omitempty"`
}

// Merge sets each part that other has, and keeps the rest.
func (p *Parts) Merge(other Parts) {
	to, from := reflect.ValueOf(p).Elem(), reflect.ValueOf(other)
	for i := range from.NumField() {
		if !from.Field(i).IsZero() {
			to.Field(i).Set(from.Field(i))
		}
	}
}

// File is one that the plugin which Cleat replaces would need for its DEL, if it came back in Cleat's place.
type File struct {
	Path    string          `json:"path"`
	Content json.RawMessage `json:"content"`
}

// Store is one network's directory of host-local leases.
type Store struct {
	Dir string `json:"dir"`
	// Bridge and Routed say how the host sees every holder of a lease: as a port
	// of this bridge, or by a route of its own. With neither, it cannot.
	Bridge string `json:"bridge,omitempty"`
	Routed bool   `json:"routed,omitempty"`
}

// Visible reports whether the host sees every holder of a lease.
func (s Store) Visible() bool { return s.Bridge != "" || s.Routed }

// Leases are addresses reserved in a store.
type Leases struct {
	Store
	Addresses []netip.Prefix `json:"addresses"`
}

// Delegate is a call to a third-party plugin, with all that its DEL needs.
type Delegate struct {
	Type string `json:"type"`
	// Path is CNI_PATH, and Args is CNI_ARGS.
	Path   string          `json:"path"`
	Args   string          `json:"args,omitempty"`
	Config json.RawMessage `json:"config"`
	// Chained says that it follows the plugin that made the interface, and so is deleted before that.
	Chained bool `json:"chained,omitempty"`
}

// HostLink is a link in the host's namespace. Names and indexes are reused, so
// its random hardware address is the mark that identifies it.
type HostLink struct {
	Name string `json:"name"`
	MAC  string `json:"mac"`
	// Index leads to a link of Cleat's that has been renamed. Another maker's must match it, since
	// Calico gives every sandbox of a pod the same name and address.
	Index int `json:"index,omitempty"`
}

// Bridge is shared by a network, and outlives its attachments.
type Bridge struct {
	Name     string         `json:"name"`
	Promisc  bool           `json:"promisc,omitempty"`
	Gateways []netip.Prefix `json:"gateways,omitempty"`
	// MAC is the address that the container knows the gateways by, for when their link has to be made again.
	MAC string `json:"mac,omitempty"`
	// OnConflict says what to do about other addresses on the bridge, except Siblings.
	OnConflict Conflict `json:"onConflict,omitempty"`
	// Siblings are the gateways of the network's other ranges.
	Siblings []netip.Prefix `json:"siblings,omitempty"`
	// Filtering says that it keeps VLANs apart.
	Filtering bool `json:"filtering,omitempty"`
	// GatewayVLAN, if set, puts the gateways on a link of their own in that VLAN.
	GatewayVLAN int `json:"gatewayVLAN,omitempty"`
}

// GatewayLink names the link that has the gateways.
func (b Bridge) GatewayLink() string {
	if b.GatewayVLAN == 0 {
		return b.Name
	}
	return fmt.Sprintf("%s.%d", b.Name, b.GatewayVLAN)
}

// VLANs are those of a bridge port.
type VLANs struct {
	// Native is the one of untagged frames.
	Native int         `json:"native"`
	Tagged []VLANRange `json:"tagged,omitempty"`
	// KeepDefault leaves the port in the VLAN that the bridge gives to new ports.
	KeepDefault bool `json:"keepDefault,omitempty"`
}

// VLANRange includes both its ends.
type VLANRange struct {
	First int `json:"first"`
	Last  int `json:"last"`
}

// Conflict is a way to treat a bridge address that is in a gateway's way.
type Conflict string

// The ways. The zero value leaves the address beside the gateway.
const (
	Refuse  Conflict = "refuse"
	Replace Conflict = "replace"
)

// Routed is the host's side of a veth that has no bridge.
type Routed struct {
	// Gateways are the addresses by which the container knows the host's end.
	Gateways []netip.Addr `json:"gateways"`
	// MAC, if set, is the address of the host's end, whose mark is then only in its alias.
	MAC string `json:"mac,omitempty"`
}

// Veth is the container's interface and its other end, which is a bridge's port or routed.
type Veth struct {
	Host     HostLink `json:"host"`
	Bridge   Bridge   `json:"bridge,omitzero"`
	Routed   *Routed  `json:"routed,omitempty"`
	Hairpin  bool     `json:"hairpin,omitempty"`
	Isolated bool     `json:"isolated,omitempty"`
	MTU      int      `json:"mtu,omitempty"`
	VLANs    *VLANs   `json:"vlans,omitempty"`
	// SpoofCheck drops the container's frames that have another source than its MAC address.
	SpoofCheck bool `json:"spoofCheck,omitempty"`
	// Primary says that it is on the cluster's pod network, wherever its addresses lie.
	Primary bool `json:"primary,omitempty"`
	// Separate says that it is on a secondary network's bridge that has no address of the host's, wherever its addresses lie.
	Separate bool `json:"separate,omitempty"`
	Queues   int  `json:"queues,omitempty"`
	Inside
}

// OnPodNetwork reports whether NetworkPolicy covers it.
func (v Veth) OnPodNetwork(networks []netip.Prefix) bool {
	return !v.Down && !v.Separate && slices.ContainsFunc(v.Addresses, func(p netip.Prefix) bool {
		return v.Primary || kernel.Covers(networks, kernel.SingleIP(p.Addr()))
	})
}

// HostMAC returns the address that the host's end has.
func (v Veth) HostMAC() string { return cmp.Or(cmp.Or(v.Routed, new(Routed)).MAC, v.Host.MAC) }

// Inside describes an interface in the container.
type Inside struct {
	MAC       string         `json:"mac"`
	Down      bool           `json:"down,omitempty"`
	DAD       bool           `json:"dad,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
	Routes    []cni.Route    `json:"routes,omitempty"`
}

// Tuning is a change to the container's interface and namespace.
type Tuning struct {
	Sysctls map[kernel.Sysctl]string `json:"sysctls,omitempty"`
	// Index and MAC identify the interface as it was found.
	Index  int          `json:"index,omitempty"`
	MAC    string       `json:"mac,omitempty"`
	Wanted LinkSettings `json:"wanted,omitzero"`
	Before LinkSettings `json:"before,omitzero"`
}

// LinkSettings holds only the settings that are to change.
type LinkSettings struct {
	MAC      string `json:"mac,omitempty"`
	Promisc  *bool  `json:"promisc,omitempty"`
	MTU      int    `json:"mtu,omitempty"`
	Allmulti *bool  `json:"allmulti,omitempty"`
	TxQLen   *int   `json:"txQLen,omitempty"`
}

func (s LinkSettings) String() string {
	text, _ := json.Marshal(s) // Nothing in it can fail to encode.
	return string(text)
}

// Limit shapes the traffic of the host's end of a veth. Directions are as the
// container sees them.
type Limit struct {
	Link    HostLink `json:"link"`
	Ingress Bucket   `json:"ingress,omitzero"`
	Egress  Bucket   `json:"egress,omitzero"`
	// IFB is the device that queues egress traffic.
	IFB HostLink `json:"ifb,omitzero"`
}

// Bucket is a token bucket. The zero value is no limit.
type Bucket struct {
	BytesPerSecond uint64 `json:"bytesPerSecond"`
	BurstBytes     uint32 `json:"burstBytes"`
}

func (b Bucket) String() string {
	return fmt.Sprintf("%d bit/s with a burst of %d bytes", 8*b.BytesPerSecond, b.BurstBytes)
}

// Before encoding/json reads or writes a record, it prepares every type that a record could hold, which takes a tenth
// of a call's time. It stops at a type that encodes itself. So these methods keep the rarer parts from costing
// anything in a call that lacks them.

// MarshalJSON is the default encoding.
func (p *DHCP) MarshalJSON() ([]byte, error) {
	type plain DHCP
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Group) MarshalJSON() ([]byte, error) {
	type plain Group
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Limit) MarshalJSON() ([]byte, error) {
	type plain Limit
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Retraction) MarshalJSON() ([]byte, error) {
	type plain Retraction
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *SourceRouting) MarshalJSON() ([]byte, error) {
	type plain SourceRouting
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Sublink) MarshalJSON() ([]byte, error) {
	type plain Sublink
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Tuning) MarshalJSON() ([]byte, error) {
	type plain Tuning
	return json.Marshal((*plain)(p))
}
