package policy

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"path"
	"reflect"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A secondary network is one that a NetworkAttachmentDefinition describes. Its name is the definition's NAMESPACE/NAME. Its
// addresses are its own, and may overlap those of any other network.

// Interface is a pod's interface on a secondary network, on this node.
type Interface struct {
	Pod ledger.Pod
	// Sandbox is its container's ID, and Name what it is called there.
	Sandbox, Name, Network string
	// Addresses is empty for a network with no IPAM. Gateways are the node's own addresses on the network.
	Addresses, Gateways []netip.Addr
	// NodeLocal says that each node gives out the network's addresses by itself, so other nodes' pods may have the same ones.
	NodeLocal bool
	// HostLink is the host's end of a veth. If that is a bridge's port, Bridges has the links by which the host sees its packets.
	HostLink string
	Bridges  []string
	// MACs has the address that a veth was given, and any that a later plugin gave it.
	MACs []net.HardwareAddr
	// Separate says that the host has no address on that bridge.
	Separate bool
	Created  time.Time
}

// secondary is what a cluster knows of its secondary networks. All its views share it.
type secondary struct {
	interfaces []Interface
	// owners has the pods of those interfaces. A pod outlasts its object there, since one that was deleted by force runs on.
	owners map[ledger.Pod]*Pod
	// published has the other nodes' pods that have addresses on secondary networks.
	published map[podName]*Pod
	// version rises with each change that can concern an interface. holders and ranges are derived, and are nil after a change.
	version int
	holders map[string]map[netip.Addr][]*Pod
	ranges  map[peerKey][]Range
}

// view is the network that a Cluster answers for. The zero value is the pod network.
type view struct {
	network string
	// through, if set, is an interface that a packet has passed, and address is the one that its pod used there.
	through *Interface
	address netip.Addr
}

// On returns the cluster as a secondary network sees it. The result is only for reading, until the cluster's next change.
func (c *Cluster) On(network string) *Cluster {
	on := *c
	on.view, on.networks = view{network: network}, nil
	return &on
}

// Through is On for a connection that has passed an interface in a direction. The interface's pod is that end of the
// connection, whichever address it has used.
func (c *Cluster) Through(i Interface, flow agentapi.Flow, d Direction) *Cluster {
	on := c.On(i.Network)
	on.view.through = &i
	on.view.address, _ = d.ends(flow)
	return on
}

// covers reports whether a policy is for a network. The pod network has no name.
func (p *Policy) covers(network string) bool {
	return network == "" && len(p.Networks) == 0 || slices.Contains(p.Networks, network)
}

func (c *Cluster) touchSecondary() {
	s := c.secondary
	if s.holders, s.ranges = nil, nil; len(s.interfaces) > 0 {
		s.version, c.changes.Interfaces = s.version+1, true
	}
}

// SecondaryVersion returns a number that changes whenever the rules of an interface may.
func (c *Cluster) SecondaryVersion() int { return c.secondary.version }

// SetInterfaces replaces this node's interfaces on secondary networks.
func (c *Cluster) SetInterfaces(all []Interface) {
	s := c.secondary
	if len(all)+len(s.interfaces) == 0 || reflect.DeepEqual(all, s.interfaces) {
		return
	}
	owners := map[ledger.Pod]*Pod{}
	for _, i := range all {
		if owners[i.Pod] = c.pods.get(i.Pod); !owners[i.Pod].runs(i.Pod) {
			owners[i.Pod] = cmp.Or(s.owners[i.Pod], &Pod{Pod: i.Pod, Node: c.node, Unknown: true})
		}
	}
	s.interfaces, s.owners, s.version, c.changes.Interfaces = all, owners, s.version+1, true
	c.touchSecondary()
}

// Interfaces returns this node's interfaces on secondary networks. Callers must not change them.
func (c *Cluster) Interfaces() []Interface { return c.secondary.interfaces }

func (c *Cluster) addSecondary(pod *Pod) {
	if pod.Node != c.node {
		if len(pod.Secondary) > 0 {
			c.secondary.published[nameOf(pod.Pod)] = pod
			c.touchSecondary()
		}
		return
	}
	for sandbox := range c.secondary.owners {
		if pod.runs(sandbox) {
			c.secondary.owners[sandbox] = pod
			c.touchSecondary()
		}
	}
}

func (c *Cluster) removeSecondary(pod *Pod) {
	if c.secondary.published[nameOf(pod.Pod)] != nil {
		delete(c.secondary.published, nameOf(pod.Pod))
		c.touchSecondary()
	}
}

// holdersOn returns the pods that have each address of a network. An address can be chosen by a pod's owner, so a pod of this
// node does not outrank another node's, unless the nodes give out their addresses separately.
func (c *Cluster) holdersOn(network string) map[netip.Addr][]*Pod {
	s := c.secondary
	if s.holders != nil {
		return s.holders[network]
	}
	s.holders = map[string]map[netip.Addr][]*Pod{}
	add := func(network string, addresses []netip.Addr, pod *Pod, outranks bool) {
		if s.holders[network] == nil {
			s.holders[network] = map[netip.Addr][]*Pod{}
		}
		for _, addr := range addresses {
			others := slices.DeleteFunc(s.holders[network][addr],
				func(p *Pod) bool { return p == pod || outranks && p.Node != c.node })
			s.holders[network][addr] = append(others, pod)
		}
	}
	for _, pod := range s.published {
		for name, addresses := range pod.Secondary {
			add(name, addresses, pod, false)
		}
	}
	for _, i := range s.interfaces {
		add(i.Network, i.Addresses, s.owners[i.Pod], i.NodeLocal)
	}
	return s.holders[network]
}

// holderOn returns the holder of an address on any of some secondary networks.
func (c *Cluster) holderOn(addr netip.Addr, networks ...string) (h Holder) {
	if i := c.view.through; i != nil && addr == c.view.address {
		return Holder{Here: true, candidates: []candidate{c.ownerOf(*i)}}
	}
	for _, network := range networks {
		for _, pod := range c.holdersOn(network)[addr] {
			h.candidates, h.Here = append(h.candidates, c.candidate(pod)), h.Here || pod.Node == c.node
		}
	}
	slices.SortFunc(h.candidates, compareCandidates)
	return h
}

func (c *Cluster) ownerOf(i Interface) candidate {
	return c.candidate(cmp.Or(c.secondary.owners[i.Pod], &Pod{Pod: i.Pod, Node: c.node, Unknown: true}))
}

// peerAt is At for a policy's rules. Several definitions can describe one link, as when each namespace has its own. So an
// address that no pod has on this network counts by the policy's other networks.
func (c *Cluster) peerAt(addr netip.Addr, policy *Policy) Holder {
	if h := c.At(addr); h.IsPod() || len(policy.Networks) < 2 {
		return h
	}
	return c.holderOn(addr, policy.Networks...)
}

// fromGateway reports whether a connection on a secondary network goes from this node to one of its own pods.
func (c *Cluster) fromGateway(flow agentapi.Flow) bool {
	if i := c.view.through; i != nil && flow.To.Address == c.view.address {
		return slices.Contains(i.Gateways, flow.From.Address)
	}
	return slices.ContainsFunc(c.secondary.interfaces, func(i Interface) bool {
		return i.Network == c.view.network && slices.Contains(i.Addresses, flow.To.Address) &&
			slices.Contains(i.Gateways, flow.From.Address)
	})
}

// ForbidsThrough reports whether an interface's own policies would not let a connection start.
func (c *Cluster) ForbidsThrough(i Interface, flow agentapi.Flow, d Direction) bool {
	on := c.Through(i, flow, d)
	return flow.From.Address != flow.To.Address && on.decide(on.selectionOf(c.ownerOf(i), d).Enforced(), flow, d, started).denied &&
		(d == Egress || !on.fromGateway(flow))
}

// Guarded reports whether an interface may send only from its own addresses. That is so once a policy lists its network, if the
// policy is of the pod's namespace or the network's. Any other tenant's policy must not affect the pod.
func (c *Cluster) Guarded(i Interface) bool {
	lists := func(p *Policy) bool { return !p.Trial && p.covers(i.Network) }
	return slices.ContainsFunc(c.policiesIn[i.Pod.Namespace], lists) || slices.ContainsFunc(c.policiesIn[path.Dir(i.Network)], lists)
}

// NetworksAt names the secondary networks on which a pod has an address.
func (c *Cluster) NetworksAt(addr netip.Addr) (networks []string) {
	c.holdersOn("")
	for network, holders := range c.secondary.holders {
		if len(holders[addr]) > 0 {
			networks = append(networks, network)
		}
	}
	slices.Sort(networks)
	return networks
}

// SecondaryOf returns a pod's addresses by network. For a pod of this node they come from its interfaces.
func (c *Cluster) SecondaryOf(pod *Pod) map[string][]netip.Addr {
	if pod.Node != c.node {
		return pod.Secondary
	}
	all := map[string][]netip.Addr{}
	for _, i := range c.secondary.interfaces {
		if len(i.Addresses) > 0 && pod.runs(i.Pod) {
			all[i.Network] = append(all[i.Network], i.Addresses...)
		}
	}
	return all
}

// Unpublished returns this node's pods whose objects do not have their true addresses on secondary networks.
func (c *Cluster) Unpublished() (pods []*Pod) {
	for _, pod := range c.pods.here {
		if !pod.Finished && !maps.EqualFunc(pod.Secondary, c.SecondaryOf(pod), slices.Equal) {
			pods = append(pods, pod)
		}
	}
	return pods
}

// noPod is the reason why no policy applies to an end of a connection that is not a pod.
func (c *Cluster) noPod(addr netip.Addr) string {
	switch {
	case c.view.network != "":
		return fmt.Sprintf("no pod is known to have this address on %s, so no policy selects it", c.view.network)
	case within(c.networks, addr):
		return "no pod has this address, so no policy selects it"
	}
	return "it is not on the pod network, so no policy selects it"
}
