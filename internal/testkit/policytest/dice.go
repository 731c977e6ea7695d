package policytest

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// Ports are the ports that random policies name. Servers must answer on them all.
var Ports = []uint16{80, 81, 82}

// Dice generates random objects that the API server accepts. It uses so few names and labels that selectors often match.
type Dice struct {
	*rand.Rand
	// Namespaces are the cluster's namespaces, and Addresses are the addresses that random ipBlocks contain.
	Namespaces []string
	Addresses  []netip.Addr
	// PodCIDRs has the subnets of nodes, by name. A node with none can have any address.
	PodCIDRs map[string]kernel.PerFamily[netip.Prefix]
	// SourcePorts are those that random rules name, and that their probes come from.
	SourcePorts []uint16
	// Domains lets rules have domain names.
	Domains bool
}

// Names are those that random domain names stand for, or just fail to.
var Names = []string{"a.test", "www.a.test", "eu.www.a.test", "b.test", "www.b.test", "aa.test", "a.test.example"}

func (d *Dice) domain() string {
	return Pick(d, "a.test", "*.a.test", "*.A.test.", "WWW.a.test", "*.www.a.test", "b.test.", "*.b.test", "*.test", "*.example")
}

// NewDice returns dice that a seed determines.
func NewDice(seed uint64, namespaces ...string) *Dice {
	// Each seed has source ports of its own, so that no connection of an earlier one is in the way.
	port := 5000 + uint16(seed%2000)*2
	return &Dice{Rand: rand.New(rand.NewPCG(seed, 0)), Namespaces: namespaces, SourcePorts: []uint16{port, port + 1}}
}

// Pick returns one of the choices at random.
func Pick[T any](d *Dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func upTo[T any](d *Dice, most int, generate func() T) (some []T) {
	for range d.IntN(most + 1) {
		some = append(some, generate())
	}
	return some
}

// Keys are the keys of the random labels.
var Keys = []string{"app", "tier"}

const nameKey = "kubernetes.io/metadata.name"

func (d *Dice) value() string { return Pick(d, "a", "a", "b", "b", "") }

// Labels returns random labels for a pod.
func (d *Dice) Labels() policy.Labels {
	labels := policy.Labels{}
	for _, key := range Keys {
		if d.IntN(4) > 0 {
			labels[key] = d.value()
		}
	}
	return labels
}

// NamespaceLabels returns random labels for a namespace.
func (d *Dice) NamespaceLabels(name string) policy.Labels {
	labels := d.Labels()
	labels[nameKey] = name
	return labels
}

// NamedPorts returns random named ports for a pod.
func (d *Dice) NamedPorts() (ports []policy.NamedPort) {
	for _, name := range []string{"web", "admin"} {
		if d.IntN(4) > 0 {
			ports = append(ports, policy.NamedPort{Name: name, Protocol: policy.ProtocolNamed(Pick(d, "TCP", "TCP", "UDP")), Number: Pick(d, Ports...)})
		}
	}
	return ports
}

func (d *Dice) selector() *policy.Selector {
	selector := new(policy.Selector)
	if d.IntN(3) == 0 {
		selector.MatchLabels = policy.Labels{Pick(d, Keys...): d.value()}
	}
	for range Pick(d, 0, 0, 0, 1, 1, 2) {
		r := policy.Requirement{Key: Pick(d, Keys...), Operator: Pick(d, "In", "NotIn", "Exists", "DoesNotExist")}
		if r.Operator == "In" || r.Operator == "NotIn" {
			r.Values = append(upTo(d, 1, d.value), d.value())
		}
		selector.MatchExpressions = append(selector.MatchExpressions, r)
	}
	return selector
}

func (d *Dice) block() *source.IPBlock {
	around := Pick(d, d.Addresses...)
	size := around.BitLen()
	whole := netip.PrefixFrom(around, Pick(d, 0, 0, size/2, size-8, size-1, size)).Masked()
	block := &source.IPBlock{CIDR: whole.String()}
	for range d.IntN(5) {
		if hole := netip.PrefixFrom(Pick(d, d.Addresses...), size-Pick(d, 0, 0, 1, 8)).Masked(); whole.Contains(hole.Addr()) && hole.Bits() > whole.Bits() {
			block.Except = append(block.Except, hole.String())
		}
	}
	return block
}

func (d *Dice) peer() source.Peer {
	switch d.IntN(6) {
	case 0:
		return source.Peer{PodSelector: d.selector()}
	case 1:
		return source.Peer{NamespaceSelector: d.selector()}
	case 2:
		return source.Peer{NamespaceSelector: d.selector(), PodSelector: d.selector()}
	case 3:
		return source.Peer{NamespaceSelector: &policy.Selector{MatchLabels: policy.Labels{nameKey: Pick(d, d.Namespaces...)}}}
	default:
		return source.Peer{IPBlock: d.block()}
	}
}

func (d *Dice) portNumber() int64 { return int64(Pick(d, Ports...)) }

func (d *Dice) port() source.Port {
	port := source.Port{Protocol: Pick(d, "", "", "TCP", "UDP", "UDP", "SCTP")}
	switch d.IntN(6) {
	case 0, 1:
		port.Port.Name = Pick(d, "web", "web", "admin", "absent")
	case 2:
		port.Port.Number = d.portNumber()
	case 3:
		port.Port.Number = d.portNumber()
		port.EndPort = port.Port.Number + Pick[int64](d, 0, 1, 1000)
	case 4:
		port.Port.Number, port.EndPort = 1, d.portNumber()
	}
	return port
}

// Policy returns a random NetworkPolicy.
func (d *Dice) Policy(name string) *NetworkPolicy {
	return &NetworkPolicy{Namespace: Pick(d, d.Namespaces...), Name: name, Trial: d.IntN(8) == 0, Spec: source.NetworkPolicy{
		PodSelector: *d.selector(),
		Ingress:     upTo(d, 3, func() source.Rule { return source.Rule{From: upTo(d, 3, d.peer), Ports: upTo(d, 3, d.port)} }),
		Egress:      upTo(d, 2, func() source.Rule { return source.Rule{To: upTo(d, 3, d.peer), Ports: upTo(d, 3, d.port)} }),
		PolicyTypes: Pick(d, nil, nil, []string{"Ingress"}, []string{"Egress"}, []string{"Ingress", "Egress"}),
	}}
}

func (d *Dice) podSet() source.PodSet {
	switch d.IntN(4) {
	case 0:
		return source.PodSet{Namespaces: d.selector()}
	case 1:
		return source.PodSet{Namespaces: &policy.Selector{MatchLabels: policy.Labels{nameKey: Pick(d, d.Namespaces...)}}}
	}
	return source.PodSet{Pods: &source.NamespacedPods{NamespaceSelector: *d.selector(), PodSelector: *d.selector()}}
}

// clusterRule returns a rule of a kind. The API allows named ports only with peers that are pods.
func (d *Dice) clusterRule(kind policy.Kind, direction policy.Direction) source.ClusterRule {
	rule := source.ClusterRule{Name: Pick(d, "", "named"), Action: Pick(d, "Accept", "Deny", "Pass")}
	if rule.Action == "Accept" && kind != ClusterKind || rule.Action == "Pass" && kind == BaselineKind {
		rule.Action = "Allow"
	}
	domains := d.Domains && direction == policy.Egress && kind != BaselineKind && strings.HasPrefix(rule.Action, "A") && d.IntN(4) > 0
	onlyPods := direction == policy.Ingress || d.IntN(2) == 0 && !domains
	if domains {
		rule.To = []source.ClusterPeer{{DomainNames: slices.Compact([]string{d.domain(), d.domain()})}}
	}
	for range 1 + d.IntN(2) {
		peer := source.ClusterPeer{PodSet: d.podSet()}
		if choice := d.IntN(3); !onlyPods && choice == 0 {
			peer = source.ClusterPeer{Nodes: d.selector()}
		} else if !onlyPods && choice == 1 {
			peer = source.ClusterPeer{Networks: slices.Compact([]string{d.block().CIDR, d.block().CIDR})}
		}
		if direction == policy.Ingress {
			rule.From = append(rule.From, peer)
		} else {
			rule.To = append(rule.To, peer)
		}
	}
	for range Pick(d, 0, 1, 1, 2, 3) {
		port := d.port()
		for port.Port.Number == 0 && (port.Port.Name == "" || !onlyPods) {
			port = d.port()
		}
		if kind == ClusterKind {
			rule.Protocols = append(rule.Protocols, asProtocol(port))
		} else {
			rule.Ports = append(rule.Ports, asAdminPort(port))
		}
	}
	return rule
}

func asProtocol(port source.Port) source.Protocol {
	if port.Port.Name != "" {
		return source.Protocol{DestinationNamedPort: port.Port.Name}
	}
	ports := new(source.ProtocolPorts)
	if port.EndPort > port.Port.Number {
		ports.DestinationPort.Range = &source.PortRange{Start: port.Port.Number, End: port.EndPort}
	} else {
		ports.DestinationPort.Number = port.Port.Number
	}
	return map[string]source.Protocol{"TCP": {TCP: ports}, "UDP": {UDP: ports}, "SCTP": {SCTP: ports}}[cmp.Or(port.Protocol, "TCP")]
}

func asAdminPort(port source.Port) source.AdminPort {
	switch protocol := cmp.Or(port.Protocol, "TCP"); {
	case port.Port.Name != "":
		return source.AdminPort{NamedPort: port.Port.Name}
	case port.EndPort > port.Port.Number:
		return source.AdminPort{PortRange: &source.PortRange{Protocol: protocol, Start: port.Port.Number, End: port.EndPort}}
	default:
		return source.AdminPort{PortNumber: &source.PortNumber{Protocol: protocol, Port: port.Port.Number}}
	}
}

// ClusterPolicy returns a random policy of a cluster-wide kind.
func (d *Dice) ClusterPolicy(kind policy.Kind, name string) *ClusterPolicy {
	p := &ClusterPolicy{Kind: kind, Name: name, Trial: d.IntN(8) == 0, Spec: source.ClusterNetworkPolicy{
		Subject: d.podSet(),
		Ingress: upTo(d, 3, func() source.ClusterRule { return d.clusterRule(kind, policy.Ingress) }),
		Egress:  upTo(d, 3, func() source.ClusterRule { return d.clusterRule(kind, policy.Egress) }),
	}}
	if kind == ClusterKind {
		p.Spec.Tier = Pick(d, "Admin", "Admin", "Baseline")
	}
	if kind != BaselineKind {
		p.Spec.Priority = Pick[int64](d, 0, 5, 5, 40, 1000)
	}
	return p
}

// World returns random policies of every kind, with random labels for the namespaces, for copies of the pods, and for their nodes.
func (d *Dice) World(pods []*policy.Pod) World {
	w := World{Namespaces: map[string]policy.Labels{}, Pods: slices.Clone(pods), Nodes: map[string]*policy.Node{}}
	for _, name := range d.Namespaces {
		w.Namespaces[name] = d.NamespaceLabels(name)
	}
	for i, pod := range pods {
		w.Pods[i] = new(*pod)
		w.Pods[i].Labels = d.Labels()
		w.Nodes[pod.Node] = &policy.Node{Labels: d.Labels(), Addresses: pod.NodeAddresses, PodCIDRs: d.PodCIDRs[pod.Node]}
	}
	for i := range 1 + d.IntN(6) {
		w.Policies = append(w.Policies, d.Policy(fmt.Sprint("policy", i)))
	}
	for i := range Pick(d, 0, 1, 2, 3, 5) {
		w.ClusterPolicies = append(w.ClusterPolicies, d.ClusterPolicy(Pick(d, ClusterKind, ClusterKind, AdminKind), fmt.Sprint("wide", i)))
	}
	if d.IntN(3) == 0 {
		w.ClusterPolicies = append(w.ClusterPolicies, d.ClusterPolicy(BaselineKind, "default"))
	}
	// Names decide only where a denial follows, which other random policies seldom have.
	if d.Domains && d.IntN(3) == 0 {
		names := AllowDomains("names", d.domain())
		names.Trial, names.Spec.Subject = d.IntN(8) == 0, d.podSet()
		names.Spec.Tier, names.Spec.Priority = Pick(d, "Admin", "Baseline"), Pick[int64](d, 0, 20)
		w.ClusterPolicies = append(w.ClusterPolicies, names)
	}
	return w
}
