package policytest

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

var (
	accountNames = []string{"default", "robot"}
	serviceNames = []string{"front", "back"}
	tierNames    = []string{"early", "late", "kube-admin", "default"}
)

// sometimes returns a generated value once in so many times, and otherwise the zero value.
func sometimes[T any](d *Dice, in int, generate func() T) (value T) {
	if d.IntN(in) == 0 {
		return generate()
	}
	return value
}

func oneOrMore[T any](d *Dice, generate func() T) []T {
	return append(upTo(d, 2, generate), generate())
}

// expression returns a selector of plain labels.
func (d *Dice) expression() string {
	key, value := Pick(d, Keys...), d.value()
	switch d.IntN(10) {
	case 0:
		return fmt.Sprintf("(%s) %s %s", d.expression(), Pick(d, "&&", "||", "||"), d.expression())
	case 1:
		return Pick(d, "has(", "!has(") + key + ")"
	case 2:
		return fmt.Sprintf("%s %s {'%s', '%s'}", key, Pick(d, "in", "not in"), value, d.value())
	case 3:
		return fmt.Sprintf("projectcalico.org/name %s '%s'", Pick(d, "==", "!="), Pick(d, slices.Concat(d.Namespaces, accountNames)...))
	}
	return fmt.Sprintf("%s %s '%s'", key, Pick(d, "==", "==", "!=", "!=", "starts with"), value)
}

// endpointSelector can also ask for the labels that Calico adds.
func (d *Dice) endpointSelector() string {
	switch d.IntN(12) {
	case 0, 1:
		return "all()"
	case 2:
		return fmt.Sprintf("%s%s == '%s'", Pick(d, "pcns.", "pcsa."), Pick(d, Keys...), d.value())
	case 3:
		return Pick(d, "projectcalico.org/orchestrator == 'k8s'", "projectcalico.org/serviceaccount == 'robot'",
			"projectcalico.org/namespace == '"+d.Namespaces[0]+"'", "!has(projectcalico.org/namespace)")
	}
	return d.expression()
}

func (d *Dice) net() string {
	addr := Pick(d, d.Addresses...)
	size := addr.BitLen()
	return Pick(d, addr.String(), netip.PrefixFrom(addr, Pick(d, 1, size/2, size-8, size-1, size)).String())
}

func (d *Dice) calicoPorts(numbers []uint16, protocol source.PortID) []source.PortID {
	return oneOrMore(d, func() source.PortID {
		named, number := source.PortID{Name: Pick(d, "web", "admin", "client")}, Pick(d, numbers...)
		if protocol == (source.PortID{}) {
			return named
		}
		return Pick(d, named, source.PortID{Number: int64(number)}, source.PortID{Name: fmt.Sprint(number)},
			source.PortID{Name: fmt.Sprintf("%d:%d", number, Pick(d, number+1, 65535))}, source.PortID{Name: fmt.Sprint("1:", number)})
	})
}

// entity returns about one test in so many for each kind of test. numbers is nil if the protocol has no ports.
func (d *Dice) entity(in int, namespace string, numbers []uint16, protocol source.PortID) (e source.EntityRule) {
	if numbers != nil {
		ports := func() []source.PortID { return d.calicoPorts(numbers, protocol) }
		e.Ports, e.NotPorts = sometimes(d, 5, ports), sometimes(d, 6, ports)
	}
	if d.IntN(4*in) == 0 {
		e.Services = &source.ServiceMatch{Name: Pick(d, serviceNames...), Namespace: Pick(d, d.Namespaces...)}
		if namespace != "" && d.IntN(2) == 0 {
			e.Services.Namespace = ""
		}
		return e
	}
	nets := func() []string { return oneOrMore(d, d.net) }
	e.Nets, e.NotNets = sometimes(d, 3*in, nets), sometimes(d, 3*in, nets)
	e.Selector, e.NotSelector = sometimes(d, in, d.endpointSelector), sometimes(d, 2*in, d.endpointSelector)
	e.NamespaceSelector = sometimes(d, 2*in, func() string { return Pick(d, "all()", "global()", d.expression(), d.expression()) })
	e.ServiceAccounts = sometimes(d, 4*in, func() *source.ServiceAccountMatch {
		names := []string{Pick(d, accountNames...)}
		return Pick(d, &source.ServiceAccountMatch{Names: names}, &source.ServiceAccountMatch{Selector: d.expression()},
			&source.ServiceAccountMatch{Names: names, Selector: d.expression()})
	})
	return e
}

func (d *Dice) protocol() source.PortID {
	name := Pick(d, "TCP", "TCP", "UDP", "UDP", "SCTP", "ICMP", "ICMPv6")
	return Pick(d, source.PortID{Name: name}, source.PortID{Name: name}, source.PortID{Name: name},
		source.PortID{Number: Pick[int64](d, 6, 17, 47)})
}

func (d *Dice) icmp() *source.ICMPFields {
	return &source.ICMPFields{Type: new(Pick[uint8](d, 8, 128)), Code: Pick(d, nil, new(uint8(0)), new(uint8(1)))}
}

func (d *Dice) calicoRule(namespace string, direction policy.Direction) source.CalicoRule {
	rule := source.CalicoRule{
		Action:    Pick(d, "Allow", "Allow", "Allow", "Allow", "Deny", "Deny", "Pass", "Pass", "Log"),
		IPVersion: Pick(d, 0, 0, 0, 0, 0, 0, 4, 6),
		Protocol:  sometimes(d, 2, d.protocol), NotProtocol: sometimes(d, 8, d.protocol),
	}
	sources, destinations := d.SourcePorts, Ports
	if isICMP := rule.Protocol.Name == "ICMP" || rule.Protocol.Name == "ICMPv6"; isICMP || rule.Protocol.Number == 47 {
		if sources, destinations = nil, nil; isICMP {
			rule.ICMP, rule.NotICMP = sometimes(d, 2, d.icmp), sometimes(d, 2, d.icmp)
		}
	}
	// Most rules say more of the peer than of the pod itself.
	rarity := map[bool]int{true: 8, false: 2}
	rule.Source = d.entity(rarity[direction == policy.Egress], namespace, sources, rule.Protocol)
	rule.Destination = d.entity(rarity[direction == policy.Ingress], namespace, destinations, rule.Protocol)
	return rule
}

// CalicoPolicy returns a random policy of one of Calico's kinds.
func (d *Dice) CalicoPolicy(name string) CalicoPolicy {
	p := CalicoPolicy{Name: name, Namespace: Pick(d, "", Pick(d, d.Namespaces...)), Staged: d.IntN(8) == 0}
	rules := func(direction policy.Direction) []source.CalicoRule {
		all := upTo(d, 5, func() source.CalicoRule { return d.calicoRule(p.Namespace, direction) })
		// Without a last rule for the rest, nearly everything would be denied.
		return append(all, upTo(d, 1, func() source.CalicoRule { return source.CalicoRule{Action: Pick(d, "Allow", "Pass")} })...)
	}
	p.Spec = source.CalicoPolicy{
		Tier: Pick(d, "", Pick(d, tierNames...)), Order: Pick(d, nil, nil, new(0.5), new(1000.0), new(1000.0), new(2000.0)),
		Selector: Pick(d, "", d.endpointSelector()), ServiceAccountSelector: sometimes(d, 6, d.expression),
		Types:   Pick(d, nil, []string{"Ingress"}, []string{"Egress"}, []string{"Ingress", "Egress"}),
		Ingress: rules(policy.Ingress), Egress: rules(policy.Egress),
	}
	if p.Namespace == "" {
		p.Spec.NamespaceSelector = sometimes(d, 3, func() string { return Pick(d, "all()", d.expression()) })
		p.Spec.DoNotTrack = d.IntN(12) == 0
		p.Spec.ApplyOnForward = p.Spec.DoNotTrack
	}
	return p
}

// CalicoObjects returns random tiers, sets, accounts and endpoints, with no policies.
func (d *Dice) CalicoObjects() *Calico {
	c := &Calico{Tiers: map[string]source.CalicoTier{}}
	for _, name := range tierNames[:Pick(d, 1, 2, 2, 2, 4)] {
		c.Tiers[name] = source.CalicoTier{Order: Pick(d, nil, new(100.0), new(1e3), new(2e7)),
			DefaultAction: Pick(d, "", "Deny", "Pass", "Pass")}
	}
	for i := range d.IntN(5) {
		c.Sets = append(c.Sets, NetworkSet{Pick(d, "", Pick(d, d.Namespaces...)), fmt.Sprint("set", i), d.Labels(), upTo(d, 3, d.net)})
	}
	for _, namespace := range d.Namespaces {
		for _, name := range accountNames[:Pick(d, 1, 2, 2, 2)] {
			c.Accounts = append(c.Accounts, ServiceAccount{namespace, name, d.Labels()})
		}
		for i := range 3 {
			c.Slices = append(c.Slices, EndpointSlice{namespace, fmt.Sprint("slice", i), Pick(d, serviceNames...), source.EndpointSlice{
				Endpoints: upTo(d, 8, func() source.SliceEndpoint {
					return source.SliceEndpoint{Addresses: []string{Pick(d, d.Addresses...).String()}}
				}),
				Ports: oneOrMore(d, func() source.SlicePort {
					return source.SlicePort{Protocol: Pick(d, "TCP", "UDP"), Port: Pick(d, Ports...)}
				}),
			}})
		}
	}
	return c
}

// CalicoWorld is World with Calico's kinds beside fewer of Kubernetes' own. It gives the pods named ports and accounts too.
func (d *Dice) CalicoWorld(pods []*policy.Pod) World {
	w := d.World(pods)
	w.Policies, w.ClusterPolicies = w.Policies[:d.IntN(2)], w.ClusterPolicies[:min(len(w.ClusterPolicies), d.IntN(3))]
	w.Calico = d.CalicoObjects()
	for _, pod := range w.Pods {
		pod.ServiceAccount, pod.Labels[Pick(d, "pcns.app", "pcsa.app")] = Pick(d, accountNames...), "a"
		pod.Ports = append(d.NamedPorts(),
			policy.NamedPort{Name: "client", Protocol: Pick(d, ledger.TCP, ledger.UDP), Number: Pick(d, d.SourcePorts...)})
	}
	// Names decide between equals, and some of these sort differently as Calico compares them.
	for _, name := range []string{"policy", "policy-a", "default.policy1", "policy.b", "wide"}[:1+d.IntN(5)] {
		w.Calico.Policies = append(w.Calico.Policies, d.CalicoPolicy(name))
	}
	w.Calico.Release = Pick[source.CalicoRelease](d, 0, 0, 28, 31)
	for _, p := range w.Policies {
		p.Trial = d.IntN(3) == 0
	}
	return w
}

// CalicoProbes is World.Probes from random source ports, and with a ping in each family.
func (d *Dice) CalicoProbes(w World, from, to End) (probes []Probe) {
	for _, probe := range w.Probes(from, to) {
		if probe.Port == Ports[0] && probe.Protocol == ledger.TCP {
			probes = append(probes, Probe{Flow: Ping(probe.From, probe.To, Pick[uint8](d, 0, 1)), Sender: probe.Sender})
		}
		probe.SourcePort = Pick(d, d.SourcePorts...)
		probes = append(probes, probe)
	}
	for i := range probes {
		probes[i].Allowed = w.Allows(probes[i].Flow)
	}
	return probes
}
