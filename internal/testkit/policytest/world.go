package policytest

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
)

// World is a cluster's objects.
type World struct {
	Namespaces map[string]policy.Labels
	Pods       []*policy.Pod
	Policies   []*policy.Policy
}

// Ports are the ports that random policies name. Servers must answer on them all.
var Ports = []uint16{80, 81, 82}

// Dice generates random objects that the API server accepts. It uses so few names and labels that selectors often match.
type Dice struct {
	*rand.Rand
	// Namespaces are the cluster's namespaces, and Addresses are the addresses that random ipBlocks contain.
	Namespaces []string
	Addresses  []netip.Addr
}

// NewDice returns dice that a seed determines.
func NewDice(seed uint64, namespaces ...string) *Dice {
	return &Dice{Rand: rand.New(rand.NewPCG(seed, 0)), Namespaces: namespaces}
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

func (d *Dice) block() *policy.IPBlock {
	around := Pick(d, d.Addresses...)
	size := around.BitLen()
	whole := netip.PrefixFrom(around, Pick(d, 0, 0, size/2, size-8, size-1, size)).Masked()
	block := &policy.IPBlock{CIDR: whole.String()}
	for range d.IntN(5) {
		if hole := netip.PrefixFrom(Pick(d, d.Addresses...), size-Pick(d, 0, 0, 1, 8)).Masked(); whole.Contains(hole.Addr()) && hole.Bits() > whole.Bits() {
			block.Except = append(block.Except, hole.String())
		}
	}
	return block
}

func (d *Dice) peer() policy.Peer {
	switch d.IntN(6) {
	case 0:
		return policy.Peer{PodSelector: d.selector()}
	case 1:
		return policy.Peer{NamespaceSelector: d.selector()}
	case 2:
		return policy.Peer{NamespaceSelector: d.selector(), PodSelector: d.selector()}
	case 3:
		return policy.Peer{NamespaceSelector: &policy.Selector{MatchLabels: policy.Labels{nameKey: Pick(d, d.Namespaces...)}}}
	default:
		return policy.Peer{IPBlock: d.block()}
	}
}

func (d *Dice) port() policy.Port {
	port := policy.Port{Protocol: Pick(d, "", "", "TCP", "UDP", "UDP", "SCTP")}
	switch d.IntN(6) {
	case 0, 1:
		port.Port.Name = Pick(d, "web", "web", "admin", "absent")
	case 2:
		port.Port.Number = Pick(d, Ports...)
	case 3:
		port.Port.Number = Pick(d, Ports...)
		port.EndPort = port.Port.Number + Pick[uint16](d, 0, 1, 1000)
	case 4:
		port.Port.Number, port.EndPort = 1, Pick(d, Ports...)
	}
	return port
}

// Policy returns a random NetworkPolicy.
func (d *Dice) Policy(name string) *policy.Policy {
	return &policy.Policy{Namespace: Pick(d, d.Namespaces...), Name: name, Spec: policy.Spec{
		PodSelector: *d.selector(),
		Ingress:     upTo(d, 3, func() policy.Rule { return policy.Rule{From: upTo(d, 3, d.peer), Ports: upTo(d, 3, d.port)} }),
		Egress:      upTo(d, 2, func() policy.Rule { return policy.Rule{To: upTo(d, 3, d.peer), Ports: upTo(d, 3, d.port)} }),
		PolicyTypes: Pick(d, nil, nil, []string{"Ingress"}, []string{"Egress"}, []string{"Ingress", "Egress"}),
	}}
}

// World returns random policies, with random labels for the namespaces and for copies of the pods.
func (d *Dice) World(pods []*policy.Pod) World {
	w := World{Namespaces: map[string]policy.Labels{}, Pods: slices.Clone(pods)}
	for _, name := range d.Namespaces {
		w.Namespaces[name] = d.NamespaceLabels(name)
	}
	for i, pod := range pods {
		w.Pods[i] = new(*pod)
		w.Pods[i].Labels = d.Labels()
	}
	for i := range 2 + d.IntN(6) {
		w.Policies = append(w.Policies, d.Policy(fmt.Sprint("policy", i)))
	}
	return w
}

// Tell replaces what a cluster has heard from the API.
func (w World) Tell(cluster *policy.Cluster) {
	// Nodes with no podCIDR can have any address.
	nodes := map[string]kernel.PerFamily[netip.Prefix]{}
	for _, pod := range w.Pods {
		nodes[pod.Node] = kernel.PerFamily[netip.Prefix]{}
	}
	cluster.SetPodCIDRs(nodes)
	cluster.SetNamespaces(w.Namespaces)
	cluster.SetPods(w.Pods)
	cluster.SetPolicies(w.Policies)
}
