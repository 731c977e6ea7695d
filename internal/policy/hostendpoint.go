package policy

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// AllLinks is the Link of a host endpoint for every link of its node that has no endpoint of its own.
const AllLinks = "*"

// HostEndpoint is a node's interface, as a subject of policies and as a peer. It is never changed once a Cluster has it.
type HostEndpoint struct {
	Name, Node string
	// Link is a link's name or AllLinks. If it is empty, the endpoint is each link that has one of the Addresses.
	Link      string
	Addresses []netip.Addr
	Labels    Labels
	Ports     []NamedPort
	// Faults says what cannot be enforced as it was written, and UID which object to report that on.
	Faults []string
	UID    string
	// Profile decides about the node's own connections if no tier does. Its tier is the last, and denies by default.
	Profile *Policy
}

// HostEndpointKind names the address sets by which rules pick host endpoints as peers.
const HostEndpointKind Kind = "HostEndpoint"

func (e *HostEndpoint) addressSet() *AddressSet {
	set := &AddressSet{ID: ID{Kind: HostEndpointKind, Name: e.Name}, Labels: e.Labels, Ports: e.Ports, Faults: e.Faults, UID: e.UID}
	for _, addr := range e.Addresses {
		set.Ranges = append(set.Ranges, Range{addr, addr})
	}
	return set
}

// PodToHost is the reason for denying a pod's connection to its node, with HostSettings.DenyFromPods.
const PodToHost = "pod_to_host"

// Stage is a point on a packet's way through a node at which a host endpoint's policies judge it.
type Stage string

// The stages, in the order in which an arriving packet meets them. What Untracked or PreDNAT allows skips the later stages of
// its direction, and what they do not decide goes on to those.
const (
	// Untracked comes before conntrack, and sees every packet. What it allows is not tracked.
	Untracked Stage = "untracked"
	// PreDNAT sees arriving connections before a Service's address is translated.
	PreDNAT Stage = "pre-dnat"
	// Terminating is for the connections of the node itself, and Forwarded for those that pass through it.
	Terminating Stage = "host"
	Forwarded   Stage = "forward"
)

// Stages has them all.
var Stages = []Stage{Untracked, PreDNAT, Terminating, Forwarded}

// Early reports whether it is Untracked or PreDNAT.
func (s Stage) Early() bool { return s == Untracked || s == PreDNAT }

// early reports whether the policy is for an early stage. No tier's default applies there.
func (p *Policy) early() bool { return p.Host != nil && (p.Host.DoNotTrack || p.Host.PreDNAT) }

func (s *HostScope) covers(stage Stage) bool {
	switch {
	case s.DoNotTrack:
		return stage == Untracked
	case s.PreDNAT:
		return stage == PreDNAT
	}
	return stage == Terminating || stage == Forwarded && s.ApplyOnForward
}

// HostSettings is what the rules of a node's host endpoints depend on, besides the cluster.
type HostSettings struct {
	// Failsafe has the ports that no policy can close, and Rescue those that only a policy with no fault can.
	Failsafe, Rescue PortLists
	// SkipIPv6 leaves that family alone.
	SkipIPv6 bool
	// DenyFromPods keeps the node's pods from opening connections to it, with or without a host endpoint.
	DenyFromPods bool
}

// FailsafePort is a server's port that is always open.
type FailsafePort struct {
	Protocol ledger.Protocol
	Number   uint16
	// Peers, if it is valid, limits that to some addresses at the other end.
	Peers netip.Prefix
}

// hostEndpoints is what a cluster knows of them.
type hostEndpoints struct {
	byName map[string]*HostEndpoint
	// onNode has each node's endpoints by name, and at those that have an address.
	onNode map[string][]*HostEndpoint
	at     map[netip.Addr][]*HostEndpoint
	// links has the addresses of this node's links.
	links map[string][]netip.Addr
	// tunnelPeers has the addresses at which the nodes' tunnels end.
	tunnelPeers Members
}

// SetHostEndpoints replaces the host endpoints of all nodes.
func (c *Cluster) SetHostEndpoints(all []*HostEndpoint) {
	old := c.hosts
	c.hosts.byName, c.hosts.onNode = make(map[string]*HostEndpoint, len(all)), map[string][]*HostEndpoint{}
	c.hosts.at = map[netip.Addr][]*HostEndpoint{}
	for _, e := range slices.SortedFunc(slices.Values(all), func(a, b *HostEndpoint) int { return cmp.Compare(a.Name, b.Name) }) {
		if known := old.byName[e.Name]; known == e || reflect.DeepEqual(known, e) {
			e = known
		} else {
			c.SetAddressSet(e.addressSet())
		}
		c.hosts.byName[e.Name], c.hosts.onNode[e.Node] = e, append(c.hosts.onNode[e.Node], e)
		for _, addr := range e.Addresses {
			c.hosts.at[addr] = append(c.hosts.at[addr], e)
		}
	}
	for name := range old.byName {
		if c.hosts.byName[name] == nil {
			c.RemoveAddressSet(ID{Kind: HostEndpointKind, Name: name})
		}
	}
	c.changes.HostEndpoints = c.changes.HostEndpoints || !slices.Equal(old.onNode[c.node], c.hosts.onNode[c.node])
}

// HasHostEndpoints reports whether this node has any.
func (c *Cluster) HasHostEndpoints() bool { return len(c.hosts.onNode[c.node]) > 0 }

// SetHostLinks replaces the addresses of this node's links.
func (c *Cluster) SetHostLinks(links map[string][]netip.Addr) {
	before := c.HostEndpointsByLink()
	c.hosts.links = links
	c.changes.HostEndpoints = c.changes.HostEndpoints || !maps.Equal(before, c.HostEndpointsByLink())
}

// SetTunnelPeers replaces the addresses at which the nodes' tunnels end.
func (c *Cluster) SetTunnelPeers(peers []netip.Prefix) {
	ranges := make([]Range, len(peers))
	for i, prefix := range peers {
		ranges[i] = Range{prefix.Addr(), kernel.LastOf(prefix)}
	}
	ranges = Merged(ranges)
	c.changes.HostEndpoints = c.changes.HostEndpoints || c.HasHostEndpoints() && !slices.Equal(c.TunnelPeers(), ranges)
	c.hosts.tunnelPeers.Ranges = ranges
}

// TunnelPeers returns those addresses. Callers must not change them.
func (c *Cluster) TunnelPeers() []Range { return c.hosts.tunnelPeers.Ranges }

// HostEndpointsByLink returns the endpoint of each of this node's links that has one, and that for AllLinks.
// If several are for one link, the first by name counts.
func (c *Cluster) HostEndpointsByLink() map[string]*HostEndpoint { return c.endpointsOn(c.node) }

// linksOf returns the addresses of a node's links. Of another node, only what its endpoints say is known.
func (c *Cluster) linksOf(node string) map[string][]netip.Addr {
	if node == c.node {
		return c.hosts.links
	}
	links := map[string][]netip.Addr{}
	for _, e := range c.hosts.onNode[node] {
		if link := cmp.Or(e.Link, "of "+e.Name); link != AllLinks {
			links[link] = append(links[link], e.Addresses...)
		}
	}
	return links
}

func (c *Cluster) endpointsOn(node string) map[string]*HostEndpoint {
	byLink, links := map[string]*HostEndpoint{}, c.linksOf(node)
	for _, e := range c.hosts.onNode[node] {
		if e.Link != "" {
			byLink[e.Link] = cmp.Or(byLink[e.Link], e)
			continue
		}
		for link, addresses := range links {
			if slices.ContainsFunc(addresses, func(addr netip.Addr) bool { return slices.Contains(e.Addresses, addr) }) {
				byLink[link] = cmp.Or(byLink[link], e)
			}
		}
	}
	return byLink
}

// HostSelection returns the policies of an endpoint, which may be nil, with those on trial.
func (c *Cluster) HostSelection(e *HostEndpoint, stage Stage, d Direction) (selection Selection) {
	if e == nil || stage == Untracked && e.Link == AllLinks || stage == PreDNAT && d == Egress {
		return nil
	}
	for _, policy := range c.policiesIn[""] {
		if policy.appliesTo(d) && policy.SelectsHost(e.Labels) && policy.Host.covers(stage) {
			selection = append(selection, Selected{Policy: policy})
		}
	}
	if stage == Terminating {
		selection = append(selection, Selected{Policy: e.Profile})
	}
	return selection
}

// Judging returns the endpoint whose policies judge a link's packets at a stage: the link's own, or else the one for all links.
// Before translation, that one also stands in for an endpoint that has no policy there.
func (c *Cluster) Judging(own, all *HostEndpoint, stage Stage, trial bool) *HostEndpoint {
	if own == nil || stage == PreDNAT && len(c.HostSelection(own, stage, Ingress).With(trial)) == 0 {
		return all
	}
	return own
}

// With returns the selection with or without the policies on trial.
func (s Selection) With(trial bool) Selection {
	if trial {
		return s
	}
	return s.Enforced()
}
