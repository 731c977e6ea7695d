// Package policy is the one model that every policy API is translated into, and its evaluator. It is pure: nothing here
// touches a host. The package source has the translations, and nft the compiler.
//
// Tiers are consulted in order, and so are a tier's policies and a policy's rules. The first rule that matches a connection
// allows it, denies it, or passes it to the next tier, unless that rule only logs it. If none decides, the tier's default
// applies. A tier counts only if one of its policies selects the pod in that direction, and what no tier decides is allowed.
package policy

import (
	"cmp"
	"net/netip"
	"path"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Direction is the direction of a connection, as the selected pod sees it.
type Direction string

// The directions.
const (
	Ingress Direction = "ingress"
	Egress  Direction = "egress"
)

// Directions has both, in the order in which a connection meets them.
var Directions = []Direction{Egress, Ingress}

// Opposite returns the other direction.
func (d Direction) Opposite() Direction {
	if d == Egress {
		return Ingress
	}
	return Egress
}

// Kind is the kind of API object that a policy was translated from. It serves only to name the policy.
type Kind string

// NetworkPolicy is the kind that names leave out.
const NetworkPolicy Kind = "NetworkPolicy"

// InAPI returns the kind as its objects have it. A Kind has a group after a dot, if two APIs have a kind of that name.
func (k Kind) InAPI() string {
	name, _, _ := strings.Cut(string(k), ".")
	return name
}

// ID names a policy. A cluster-wide policy has no namespace.
type ID struct {
	Kind            Kind
	Namespace, Name string
}

func (id ID) String() string {
	if id.Kind == NetworkPolicy {
		id.Kind = ""
	}
	return path.Join(string(id.Kind), id.Namespace, id.Name)
}

// Action is what happens to a connection that a rule matches.
type Action string

// The actions. Allow and Deny are final, and Pass skips the rest of the tier. After Log, the next rule is tried.
const (
	Allow Action = "allow"
	Deny  Action = "deny"
	Pass  Action = "pass"
	Log   Action = "log"
)

// Tier is a group of policies. The tier with the lowest Order comes first.
type Tier struct {
	Name  string
	Order float64
	// Default is Deny or Pass. A pod that a policy selects is isolated if the default of that policy's tier is Deny.
	Default Action
	// Undefined says that a policy names it, and that the cluster has no such tier.
	Undefined bool
}

// Policy is an ordered list of rules for the pods that it selects. It is never changed once a Cluster has it.
type Policy struct {
	ID
	Tier Tier
	// Order is its place in the tier. The lowest comes first, and names decide between equals.
	Order float64
	// SortKey, if set, takes the place of its name between equals.
	SortKey string
	Subject Pods
	// Host is nil unless it can select a host's interfaces too.
	Host *HostScope
	// Networks names the secondary networks that it is for. With none, it is for the pod network.
	Networks []string
	// Rules has a key for each direction that the policy applies to, even if it has no rule there.
	Rules map[Direction][]Rule
	// Trial says that it changes no verdict, and that what it would deny is reported.
	Trial bool
	// Faults says what cannot be enforced as it was written, and what is enforced in its place.
	Faults []string

	// written is the policy as it was given, if the cluster has since put it in a tier of its own.
	written *Policy
}

// HostScope says which of a host's traffic a policy is for.
type HostScope struct {
	// ApplyOnForward adds the traffic that the host forwards.
	ApplyOnForward bool
	// PreDNAT applies it before destinations are translated, and DoNotTrack before conntrack. With either, it selects no pod.
	PreDNAT, DoNotTrack bool
	// Unreadable says that some of it has failed closed. See Selection.ForRescue.
	Unreadable bool
}

// SelectsHost reports whether the policy selects a host's interface that has these labels.
func (p *Policy) SelectsHost(labels Labels) bool {
	return p.Host != nil && (p.Subject.Filter == nil || p.Subject.Filter.Match(Entity{Labels: labels}) != No)
}

func (p *Policy) selects(pod candidate) Match {
	if p.early() {
		return No
	}
	return p.Subject.match(pod)
}

func comparePolicies(a, b *Policy) int {
	if a.Tier != b.Tier {
		return cmp.Or(cmp.Compare(a.Tier.Order, b.Tier.Order), cmp.Compare(a.Tier.Name, b.Tier.Name))
	} else if a.Order != b.Order {
		return cmp.Compare(a.Order, b.Order)
	}
	return cmp.Or(cmp.Compare(cmp.Or(a.SortKey, a.Name), cmp.Or(b.SortKey, b.Name)),
		cmp.Compare(a.Name, b.Name), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Kind, b.Kind))
}

func (p *Policy) appliesTo(d Direction) bool {
	_, applies := p.Rules[d]
	return applies
}

// Rule matches any of its peers on any of its ports, if all its conditions hold too. An empty list stands for all.
type Rule struct {
	// Name is optional.
	Name   string
	Action Action
	Peers  []Peer
	Ports  []Port
	// Family and Protocol, which is an IP protocol's number, are zero for any.
	Family     kernel.Family
	Protocol   uint8
	Conditions []Condition
}

// Peer is a set of addresses. At most one field is set, and the zero Peer has no address.
type Peer struct {
	Pods  *Pods
	Nodes *Selector
	Sets  *Sets `json:",omitempty"`
	// Ranges are fixed addresses.
	Ranges []Range
	// Domains are DNS names, in lower case and with no final dot. A leading "*." stands for one or more labels.
	Domains []string
}

// Range is a run of addresses of one family, with both of its ends.
type Range struct{ First, Last netip.Addr }

// Contains reports whether the range has the address.
func (r Range) Contains(addr netip.Addr) bool { return !addr.Less(r.First) && !r.Last.Less(addr) }

// Port selects destination ports of a protocol, by their numbers or by the name that the server's pod gives to one. With
// neither, it selects them all. The zero Port selects nothing.
type Port struct {
	Protocol    ledger.Protocol
	First, Last uint16
	Name        string
}

// ProtocolNamed converts Kubernetes' name of a protocol. An empty name means TCP.
func ProtocolNamed(name string) ledger.Protocol {
	return ledger.Protocol(strings.ToLower(cmp.Or(name, "tcp")))
}
