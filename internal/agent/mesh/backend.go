// Package mesh keeps the kernel's routes and neighbour entries for the cluster's other nodes.
// A back end makes its devices and says which entries each peer needs. A Mesh keeps the kernel in line with that.
package mesh

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Backend is one way to send pods' packets between nodes. Constructing one changes nothing. Its methods are called one at a time.
type Backend interface {
	// EnsureDevices makes the tunnel's devices, or adopts or repairs them. It changes nothing that is right already.
	EnsureDevices(Host) (Tunnel, error)
	// Entries returns the entries for a peer's subnet of one family, on the devices of the last EnsureDevices.
	// An error is the reason for refusing the peer.
	Entries(peer cluster.Node, family kernel.Family) ([]Entry, error)
	// Close ends what runs in this process. What is in the kernel stays.
	Close()
}

// PeerRouter is a Backend whose devices take the whole pod network's traffic, and pick the peer from a table of their own.
type PeerRouter interface {
	Backend
	// TunnelPeers returns the devices' tables. A peer that somebody has changed differs from what Entries returned for it.
	TunnelPeers() ([]TunnelPeer, error)
	// Change adds peers, each in place of any with the same subnet, and removes others.
	Change(add, remove []TunnelPeer) error
}

// Handshaker is a back end that agrees on a session with a peer before it sends to it.
type Handshaker interface {
	// Sessions returns the subnets of the peers that it has a session with. A device that cannot be read has none.
	Sessions() map[netip.Prefix]bool
}

// Host is the local node, as a back end needs to know it.
type Host struct {
	// Slot is this overlay's, and Others are those of the host's other overlays.
	Slot   ledger.Slot
	Others []ledger.Slot
	// Families are the pods' address families. Each has an Underlay.
	Families  []kernel.Family
	Underlays kernel.PerFamily[Underlay]
	// Published is what the node published last, perhaps before a reboot.
	Published cluster.Node
}

// isUnderlay reports whether a link is an underlay.
func (h Host) isUnderlay(index int) bool {
	return index != 0 && (index == h.Underlays.V4.Index || index == h.Underlays.V6.Index)
}

// mayHavePeers reports whether a link is an underlay, or has a segment that may hold peers.
func (h Host) mayHavePeers(index int) bool {
	on := func(segment Segment) bool { return segment.Link == index }
	return h.isUnderlay(index) || slices.ContainsFunc(h.Underlays.V4.Segments, on) || slices.ContainsFunc(h.Underlays.V6.Segments, on)
}

// Underlay is the link by which the other nodes are reached.
type Underlay struct {
	Device
	MTU int
	// Local is the node's address, on this link or on a loopback or dummy link.
	// Public is the address that peers send to, which differs behind NAT.
	Local, Public netip.Addr
	// Segments are the ranges that the host reaches with no gateway, the best first.
	Segments []Segment

	policyRouting policyRouting
}

// Segment is a range of neighbours on a link.
type Segment struct {
	netip.Prefix
	Link int
	// OutsideMain says that its route is not in the main table.
	OutsideMain bool
}

// DirectRoute returns the route that sends a peer's packets with no tunnel, if the peer is on one of the segments.
func (u Underlay) DirectRoute(peer cluster.End) (_ Route, adjacent bool) {
	i := slices.IndexFunc(u.Segments, func(segment Segment) bool { return segment.Contains(peer.Address) })
	if i < 0 {
		return Route{}, false
	}
	return Route{Dst: peer.Subnet, Via: peer.Address, Link: u.Segments[i].Link, OnLink: u.Segments[i].OutsideMain}, true
}

// NodeSegments returns the segments of the node's own link, and those of other links that have one of the nodes on them.
func (u Underlay) NodeSegments(nodes []cluster.Node) (all []netip.Prefix) {
	for _, segment := range u.Segments {
		onSegment := func(node cluster.Node) bool { return segment.Contains(node.Ends.Of(kernel.FamilyOf(u.Local)).Address) }
		if segment.Link == u.Index || slices.ContainsFunc(nodes, onSegment) {
			all = append(all, segment.Prefix)
		}
	}
	return kernel.Aggregate(all)
}

// Device is a link.
type Device struct {
	Name  string
	Index int
}

// Tunnel describes the devices that a back end has made.
type Tunnel struct {
	// Type is the back end's name as nodes publish it.
	Type     string
	Families kernel.PerFamily[FamilyTunnel]
	// Calico says that they are Calico's devices. IPIP is one that its nodes can have beside those in Families.
	Calico bool
	IPIP   FamilyTunnel
	// KeepsMarks says that outer packets inherit the inner ones' firewall marks, and so must be exempt from NAT.
	KeepsMarks bool
	// Direct says that the peers on the underlay's segments are reached with no tunnel.
	Direct bool
	// NoSourceAddress says that outer packets are routed before they have a source address.
	NoSourceAddress bool
	// Repaired has a sentence for each thing that an earlier EnsureDevices had made, and this one had to make again.
	Repaired []string
	// Former are the tunnels that are kept beside this one while the cluster changes its back end.
	Former []Tunnel
}

// All returns the former tunnels, and then this one.
func (t Tunnel) All() []Tunnel { return append(slices.Clone(t.Former), t) }

// DeviceNames returns the names of the devices of all the tunnels.
func (t Tunnel) DeviceNames() (names []string) {
	for _, one := range t.All() {
		names = append(names, one.Families.V4.Name, one.Families.V6.Name, one.IPIP.Name)
	}
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

// FamilyTunnel is a tunnel's part for the pods of one family.
type FamilyTunnel struct {
	// Device is zero if packets are routed with no tunnel. The two families may share a device.
	Device
	// MTU is the largest inner packet, and Overhead what the tunnel adds to it.
	MTU, Overhead int
	// Port is the tunnel's UDP port, if it has one.
	Port uint16
	// Data is the JSON to publish, if any.
	Data string
}

// MTU returns the largest packet that the tunnel takes in every family.
func (t Tunnel) MTU() int {
	if v4, v6 := t.Families.V4.MTU, t.Families.V6.MTU; v4 > 0 && v6 > 0 {
		return min(v4, v6)
	}
	return max(t.Families.V4.MTU, t.Families.V6.MTU)
}

// InnerMTU returns the MTU that a tunnel leaves to the pods of a family.
// configured is the key Backend.MTU, which replaces the underlay's MTU.
func InnerMTU(configured uint16, underlay Underlay, overhead int, family kernel.Family) (int, error) {
	outer, least := cmp.Or(int(configured), underlay.MTU), kernel.Pick(family, 68, 1280)
	switch {
	case outer > underlay.MTU:
		return 0, cluster.Errorf("Backend.MTU", "%d is more than the %d of the link %s; lower it, or leave it out",
			outer, underlay.MTU, underlay.Name)
	case outer-overhead < least:
		return 0, cluster.Errorf("Backend.MTU", "%d on the link %s, less the tunnel's %d, is under the %d that %s needs",
			outer, underlay.Name, overhead, least, family)
	}
	return outer - overhead, nil
}
