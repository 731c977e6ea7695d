package peering

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// Session is a wanted session, which carries the routes of its peer's address family.
type Session struct {
	Connection
	// Source is Mesh, or the name of a BGPPeer. Node is the peer's name, if it is a node.
	Source, Node string
	// Reflector says that the peer is a node which reflects routes in the session's AS.
	Reflector bool
	// Policy is a key of Plan.Policies, or empty.
	Policy string
	// Gateway, if set, is the next hop of a static route to the peer.
	Gateway netip.Addr
	// Fault says why the session must not be started. One that runs already should be left as it is.
	Fault string
}

// Mesh is the Source of the sessions of the node mesh. No object can have that name.
const Mesh = "(mesh)"

// Connection is the settings that cannot change without a reset of the session.
type Connection struct {
	Peer netip.AddrPort
	// Local is the source address, or not valid to let the kernel pick one.
	Local       netip.Addr
	AS, LocalAS uint32
	// Passive says that only the peer connects.
	Passive  bool
	Password string
	// RestartTime and Keepalive are in seconds. Keepalive may be 0.
	RestartTime, Keepalive uint16
	// TTLSecurity is the most hops that the peer may be away, or 0.
	TTLSecurity  uint8
	AllowLocalAS uint8
	// AllPaths has the peer sent every path to a prefix, if it takes several. That is of no use if all get this node as their
	// next hop, and the paths between nodes that each have their own AS would multiply.
	AllPaths bool
	// ClusterID is set if the peer is a route reflector client of this node.
	ClusterID netip.Addr
}

// Internal reports whether the session is iBGP.
func (c Connection) Internal() bool { return c.AS == c.LocalAS }

// ErrNoSecret is the error for a Secret that does not exist.
var ErrNoSecret = errors.New("it does not exist")

const (
	// maxPassword is the longest key of TCP MD5, in bytes.
	maxPassword = 80
	// maxRestartTime is the most that the capability's 12 bits can say.
	maxRestartTime = 4095
)

// peering is a session, with the spec that it comes from.
type peering struct {
	Session
	spec *Peer
}

// planSessions gives each address one session. Like BIRD under Calico, it prefers the BGPPeers of all nodes, then the mesh,
// then the other BGPPeers, and last the reverse peerings.
func (p *planner) planSessions() []peering {
	var global, specific, reverse []peering
	for _, one := range p.Peers {
		spec := &one.Spec
		if one.Err != nil || spec.selects(p.self) {
			p.report(checkPeer(one, p.Filters)...)
		}
		if one.Err != nil || spec.LocalWorkloadSelector != "" {
			continue
		}
		if spec.Node == "" && spec.NodeSelector == "" {
			global = append(global, p.forward(one.Meta.Name, spec, true)...)
		} else if spec.selects(p.self) {
			specific = append(specific, p.forward(one.Meta.Name, spec, false)...)
		}
		reverse = append(reverse, p.reverse(one.Meta.Name, spec)...)
	}
	chosen := map[netip.Addr]peering{}
	explicit := slices.Concat(global, p.mesh(), specific)
	for i, one := range slices.Concat(explicit, reverse) {
		addr := one.Peer.Addr()
		if first, taken := chosen[addr]; !taken && addr != p.self.Address.Of(kernel.FamilyOf(addr)).Addr() {
			chosen[addr] = one
		} else if taken && i < len(explicit) && one.Source != Mesh && !one.sameAs(first) {
			p.report(Problem{one.origin(), "it has no effect on a session that " + first.origin() + " sets up differently; change one of them", true})
		}
	}
	peerings := slices.SortedFunc(maps.Values(chosen), func(a, b peering) int { return a.Peer.Compare(b.Peer) })
	for _, one := range peerings {
		if node := p.Nodes[one.Node]; node != nil {
			one.Reflector = node.ClusterID.IsValid() && one.Internal()
		}
		one.AllPaths = one.Internal() || one.nextHop() == NextHopKeep
		p.plan.Sessions = append(p.plan.Sessions, one.Session)
	}
	return peerings
}

func (one peering) origin() string {
	if one.Source == Mesh {
		return "the node mesh"
	}
	return "BGPPeer " + one.Source
}

// sameAs reports whether it matters which of the two sets up the session.
func (one peering) sameAs(other peering) bool {
	one.Passive = other.Passive
	return one.Connection == other.Connection && one.Gateway == other.Gateway &&
		one.nextHop() == other.nextHop() && slices.Equal(one.spec.Filters, other.spec.Filters)
}

// selects reports whether a node is at the near end of the peer's sessions.
func (spec *Peer) selects(node *calico.Node) bool {
	if spec.NodeSelector != "" {
		return spec.nodes.Matches(node.Labels)
	}
	return spec.Node == "" || spec.Node == node.Name
}

// nodesWhere returns nodes in the order of their names, which decides between two that have one address.
func (p *planner) nodesWhere(wanted func(*calico.Node) bool) (nodes []*calico.Node) {
	for _, node := range p.Nodes {
		if wanted(node) {
			nodes = append(nodes, node)
		}
	}
	slices.SortFunc(nodes, func(a, b *calico.Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}

// waitsFor reports whether this node leaves it to another to connect. Calico compares their addresses as text.
func (p *planner) waitsFor(peer netip.Addr) bool {
	return peer.String() > p.self.Address.Of(kernel.FamilyOf(peer)).Addr().String()
}

func (c Configuration) hasMesh() bool {
	return c.NodeToNodeMeshEnabled == nil || *c.NodeToNodeMeshEnabled
}

// meshIsIdle reports whether the mesh would serve nothing in a family. No node uses a route into a VXLAN pool, and only a BGPPeer
// could be sent one. Calico is often installed with BGP off for such pools, which no BGPConfiguration shows.
func (c Cluster) meshIsIdle(family kernel.Family) bool {
	return !c.AwaitsBIRD && len(c.Peers) == 0 && !slices.ContainsFunc(c.Pools, func(one calico.Object[calico.Pool]) bool {
		return one.Spec.ForPods() && one.Spec.Encapsulation != calico.VXLAN && kernel.FamilyOf(one.Spec.CIDR.Addr()) == family
	})
}

// SpeaksBGP reports whether any node may have a session.
func (c Cluster) SpeaksBGP() bool {
	global, _ := named(c.Configurations, globalName)
	return len(c.Peers) > 0 || global.Spec.hasMesh() && (!c.meshIsIdle(kernel.IPv4) || !c.meshIsIdle(kernel.IPv6))
}

func (p *planner) mesh() (all []peering) {
	families := slices.DeleteFunc(slices.Clone(kernel.Families), p.meshIsIdle)
	if !p.global.hasMesh() || len(families) == 0 || p.self.ClusterID.IsValid() {
		return nil
	}
	spec := &Peer{Password: p.global.NodeMeshPassword, MaxRestartTime: p.global.NodeMeshMaxRestartTime}
	for _, node := range p.nodesWhere(func(node *calico.Node) bool { return !node.ClusterID.IsValid() }) {
		for _, one := range p.toNode(Mesh, spec, node, families...) {
			one.Passive = p.waitsFor(one.Peer.Addr())
			all = append(all, one)
		}
	}
	return all
}

// forward returns the sessions of a BGPPeer that selects this node.
func (p *planner) forward(name string, spec *Peer, global bool) (all []peering) {
	if spec.PeerSelector != "" {
		for _, node := range p.nodesWhere(func(node *calico.Node) bool { return spec.peers.Matches(node.Labels) }) {
			all = append(all, p.toNode(name, spec, node, kernel.Families...)...)
		}
		return all
	}
	addr, port := spec.PeerIP.Addr(), spec.PeerIP.Port()
	if !addr.IsValid() {
		return nil
	}
	one := p.newPeering(name, spec, addr, cmp.Or(uint32(spec.ASNumber), uint32(p.global.ASNumber), defaultAS))
	one.LocalAS = cmp.Or(uint32(spec.LocalASNumber), one.LocalAS)
	family := kernel.FamilyOf(addr)
	if nodes := p.nodesWhere(func(node *calico.Node) bool { return node.Address.Of(family).Addr() == addr }); len(nodes) > 0 {
		// That node's reverse peering is never passive, so one end connects.
		one.Node, one.Passive, port = nodes[0].Name, global && p.waitsFor(addr), cmp.Or(port, p.portOf(nodes[0]))
	}
	if one.Peer = netip.AddrPortFrom(addr, cmp.Or(port, defaultPort)); one.Internal() {
		one.ClusterID = p.self.ClusterID
	}
	if spec.ReachableBy.Is4() == addr.Is4() {
		one.Gateway = spec.ReachableBy
	}
	return []peering{one}
}

// reverse returns the sessions of a BGPPeer that has this node as its peer.
func (p *planner) reverse(name string, spec *Peer) (all []peering) {
	families := kernel.Families
	if spec.ReversePeering == "Manual" || spec.PeerSelector != "" && !spec.peers.Matches(p.self.Labels) {
		return nil
	} else if spec.PeerSelector == "" {
		addr, port := spec.PeerIP.Addr(), p.portOf(p.self)
		families = []kernel.Family{kernel.FamilyOf(addr)}
		if !addr.IsValid() || addr != p.self.Address.Of(families[0]).Addr() || cmp.Or(spec.PeerIP.Port(), port) != port ||
			cmp.Or(uint32(spec.ASNumber), uint32(p.global.ASNumber), defaultAS) != p.asOf(p.self) {
			return nil
		}
	}
	for _, node := range p.nodesWhere(spec.selects) {
		all = append(all, p.toNode(name, spec, node, families...)...)
	}
	return all
}

// toNode returns a session for each of the families in which both nodes have an address.
func (p *planner) toNode(source string, spec *Peer, node *calico.Node, families ...kernel.Family) (all []peering) {
	for _, family := range families {
		addr := node.Address.Of(family).Addr()
		if !addr.IsValid() || !p.self.Address.Of(family).IsValid() || node.Name == p.self.Name {
			continue
		}
		one := p.newPeering(source, spec, addr, p.asOf(node))
		one.Node, one.Peer = node.Name, netip.AddrPortFrom(addr, p.portOf(node))
		if one.Internal() && node.ClusterID != p.self.ClusterID {
			one.ClusterID = p.self.ClusterID
		}
		all = append(all, one)
	}
	return all
}

// newPeering fills in what does not depend on how the peer was selected.
func (p *planner) newPeering(source string, spec *Peer, addr netip.Addr, as uint32) peering {
	family := kernel.FamilyOf(addr)
	one := peering{spec: spec, Session: Session{Source: source, Connection: Connection{
		Local: p.self.Address.Of(family).Addr(), AS: as, LocalAS: p.asOf(p.self),
		RestartTime: min(cmp.Or(uint16(spec.MaxRestartTime), DefaultRestartTime), maxRestartTime),
		Keepalive:   uint16(spec.KeepaliveTime), TTLSecurity: spec.TTLSecurity, AllowLocalAS: spec.NumAllowedLocalASNumbers,
	}}}
	var err error
	if one.Password, err = p.password(spec.Password); err != nil {
		one.Fault = err.Error()
	} else if !one.Local.IsValid() {
		one.Fault = fmt.Sprintf("this node has no %s address; give the BGPPeer a nodeSelector, or the node an address", family)
	}
	if spec.SourceAddress == "None" {
		one.Local = netip.Addr{}
	}
	return one
}

func (p *planner) password(where *Password) (string, error) {
	if where == nil || where.SecretKeyRef.Name == "" {
		return "", nil
	}
	ref := where.SecretKeyRef
	data, err := p.Secret(ref.Name)
	password, found := data[ref.Key]
	switch {
	case ref.Optional && !found && (err == nil || errors.Is(err, ErrNoSecret)):
		return "", nil
	case err != nil:
		return "", fmt.Errorf("its password is in the Secret %s: %w", ref.Name, err)
	case !found:
		return "", fmt.Errorf("its password's Secret %s has no key %q; add that", ref.Name, ref.Key)
	case len(password) > maxPassword:
		return "", fmt.Errorf("its password in the Secret %s is longer than TCP MD5's limit of %d bytes", ref.Name, maxPassword)
	}
	return string(password), nil
}
