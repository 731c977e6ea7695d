// Package peering turns Calico's objects into what one node does in BGP: its sessions, their policies, and the routes that it
// advertises. It does no I/O.
package peering

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// Calico's defaults.
const (
	defaultAS       = 64512
	defaultPort     = 179
	defaultPriority = 1024
	// DefaultRestartTime is how many seconds a peer keeps a node's routes while that restarts.
	DefaultRestartTime = 120
)

// Objects are the three kinds that configure BGP, each in the order of their names.
type Objects struct {
	Configurations []calico.Object[Configuration]
	Peers          []calico.Object[Peer]
	Filters        []calico.Object[Filter]
}

// Cluster is all that a plan depends on.
type Cluster struct {
	Objects
	Nodes      map[string]*calico.Node
	Pools      []calico.Object[calico.Pool]
	Blocks     []calico.Object[calico.Block]
	Affinities []calico.Object[calico.Affinity]
	// Services is needed only if AdvertisesServices is true.
	Services []Service
	// Secret returns the data of a Secret. Its error is ErrNoSecret if there is none of that name.
	Secret func(name string) (map[string][]byte, error)
	// Pods has the addresses of the node's pods. It may leave out those for which NeedsRoute is false.
	Pods []netip.Prefix
	// Host is needed only if ReadsHost is true.
	Host Host
	// AwaitsBIRD says that the cluster has a calico-node which is ready only with its sessions up.
	AwaitsBIRD bool
}

// Host is the node's routing table, without the routes between nodes.
type Host struct {
	Routes []HostRoute
	// LinkTo names the link that leads to an address.
	LinkTo func(netip.Addr) string
}

// HostRoute is a route that an export rule can have advertised.
type HostRoute struct {
	Prefix netip.Prefix
	Link   string
	// Connected says that it is the network of one of the link's addresses.
	Connected bool
}

// Plan is what a node does in BGP. With no sessions it does nothing.
type Plan struct {
	Speaker Speaker
	// Sessions is in the order of the peers' addresses.
	Sessions []Session
	// Policies has those that the sessions name. Export follows each one's own export terms, and then all else is rejected.
	Policies map[string]Policy
	Export   []Term
	// Routes are those that the node originates, in order. They are sent with LocalPref, unless a filter changes that.
	Routes    []Route
	LocalPref kernel.PerFamily[uint32]
	Kernel    KernelPolicy
	// Relayed says that some node of the cluster may pass on routes, which none does in a mesh within one AS.
	Relayed bool
	// Problems names what concerns this node and is not honoured.
	Problems []string `json:"-"`
}

// Speaker is the settings that all sessions share.
type Speaker struct {
	AS       uint32
	RouterID netip.Addr
	Port     uint16
	// Listen has an address for each family that the node has.
	Listen kernel.PerFamily[netip.Addr]
}

// KernelPolicy says which learned routes belong in the kernel, and through which device.
type KernelPolicy struct {
	// Address is the node's, with the length of its subnet.
	Address kernel.PerFamily[netip.Prefix]
	// Pools has the narrowest first.
	Pools []Pool
	// Own are the node's blocks and borrowed addresses. Services are the ranges of Services' addresses.
	Own, Services []netip.Prefix
}

// Pool is what routing needs of an IPPool.
type Pool struct {
	CIDR          netip.Prefix
	Encapsulation calico.Encapsulation
	CrossSubnet   bool
}

// PoolOf returns the pool that holds a range.
func (k KernelPolicy) PoolOf(within netip.Prefix) (_ Pool, found bool) {
	for _, pool := range k.Pools {
		if kernel.Covers([]netip.Prefix{pool.CIDR}, within) {
			return pool, true
		}
	}
	return Pool{}, false
}

// NeedsRoute reports whether a pod's address is in a pool, but not leased to this node, as with the annotation ipAddrsNoIpam.
func (k KernelPolicy) NeedsRoute(pod netip.Prefix) bool {
	_, inPool := k.PoolOf(pod)
	return inPool && !kernel.Covers(k.Own, pod)
}

// planner holds what the parts of a plan share while it is made.
type planner struct {
	Cluster
	self *calico.Node
	// global is the BGPConfiguration "default", and perNode has those named "node.NAME".
	global  Configuration
	perNode map[string]Configuration
	plan    *Plan
}

// PlanFor returns the plan of a node. It fails if a BGPConfiguration of that node cannot be read, since the defaults would
// change every session.
func (c Cluster) PlanFor(self *calico.Node) (*Plan, error) {
	p := &planner{Cluster: c, self: self, perNode: map[string]Configuration{}, plan: &Plan{Policies: map[string]Policy{}}}
	for _, one := range c.Configurations {
		node, isPerNode := nodeOf(one)
		if isPerNode {
			p.perNode[node] = one.Spec
		} else if one.Meta.Name == globalName {
			p.global = one.Spec
		}
		if isPerNode && node != self.Name {
			continue
		} else if one.Err != nil && (isPerNode || one.Meta.Name == globalName) {
			return nil, fmt.Errorf("BGPConfiguration %s cannot be read: %w", one.Meta.Name, one.Err)
		}
		p.report(checkConfiguration(one)...)
	}
	p.planSpeaker()
	p.planKernel()
	peerings := p.planSessions()
	p.plan.Relayed = len(c.Peers) > 0 || slices.ContainsFunc(peerings, func(one peering) bool { return !one.Internal() })
	p.planRoutes(peerings)
	p.planPolicies(peerings)
	slices.Sort(p.plan.Problems)
	p.plan.Problems = slices.Compact(p.plan.Problems)
	return p.plan, nil
}

func (p *planner) report(problems ...Problem) {
	for _, problem := range problems {
		p.plan.Problems = append(p.plan.Problems, problem.String())
	}
}

func (p *planner) asOf(node *calico.Node) uint32 {
	return cmp.Or(node.ASNumber, uint32(p.global.ASNumber), defaultAS)
}

func (p *planner) portOf(node *calico.Node) uint16 {
	return cmp.Or(p.perNode[node.Name].ListenPort, p.global.ListenPort, defaultPort)
}

// localPref converts a route's priority, of which the lowest wins, as Calico does from 3.32.
func localPref(priority uint32) uint32 { return math.MaxInt32 - min(priority, math.MaxInt32-1) }

func (p *planner) planSpeaker() {
	speaker := Speaker{AS: p.asOf(p.self), RouterID: p.self.Address.V4.Addr(), Port: p.portOf(p.self)}
	if !speaker.RouterID.IsValid() {
		// Some routers refuse an ID that is no unicast address.
		sum := sha256.Sum256([]byte(p.self.Name))
		sum[0] = 1 + sum[0]%126
		speaker.RouterID = netip.AddrFrom4([4]byte(sum[:4]))
	}
	for _, family := range kernel.Families {
		if own := p.self.Address.Of(family).Addr(); p.global.BindMode == "NodeIP" {
			*speaker.Listen.Of(family) = own
		} else if own.IsValid() {
			*speaker.Listen.Of(family) = family.Any()
		}
	}
	p.plan.Speaker = speaker
}

func (p *planner) planKernel() {
	policy := KernelPolicy{Address: p.self.Address, Services: p.global.serviceRanges()}
	for _, one := range p.Pools {
		if pool := one.Spec; pool.CIDR.IsValid() {
			policy.Pools = append(policy.Pools, Pool{pool.CIDR, pool.Encapsulation, pool.CrossSubnet})
		}
	}
	slices.SortStableFunc(policy.Pools, func(a, b Pool) int { return b.CIDR.Bits() - a.CIDR.Bits() })
	for _, one := range p.Affinities {
		if affinity := one.Spec; affinity.Node == p.self.Name && affinity.Confirmed() && affinity.CIDR.IsValid() {
			policy.Own = append(policy.Own, affinity.CIDR.Prefix)
		}
	}
	for _, block := range p.Blocks {
		// An affinity is pending while the block is confirmed again, and after a release that a new pod has interrupted.
		if block.Spec.Node == p.self.Name {
			policy.Own = append(policy.Own, block.Spec.CIDR)
		}
		for _, borrowed := range block.Spec.Borrowed {
			if borrowed.Node == p.self.Name {
				policy.Own = append(policy.Own, kernel.SingleIP(borrowed.Addr))
			}
		}
	}
	slices.SortFunc(policy.Own, netip.Prefix.Compare)
	policy.Own = slices.Compact(policy.Own)
	p.plan.Kernel = policy
}
