package policytest

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// HostWorld is one node under Calico's host endpoints. Its reading of them follows the order of Felix's chains, and knows only
// UDP, and the selectors `has(KEY)` and `KEY == 'VALUE'`.
type HostWorld struct {
	Node string
	// Links has the addresses of the node's links, except for the pod's.
	Links     map[string][]netip.Addr
	Pod       *policy.Pod
	Endpoints []HostEndpoint
	Tiers     map[string]source.CalicoTier
	Policies  []HostPolicy
	// Inbound and Outbound are the failsafe ports.
	Inbound, Outbound []HostPort
}

// HostEndpoint is one as a user writes it.
type HostEndpoint struct {
	Name, Node, Link string
	Labels           policy.Labels
	Addresses        []netip.Addr
	Profiles         []string
	Ports            []HostPort
}

// HostPort is a named port or a failsafe port.
type HostPort struct {
	Name     string `json:"name,omitempty"`
	Protocol string `json:"protocol"`
	Port     uint16 `json:"port"`
	Net      string `json:"net,omitempty"`
}

// HostPolicy is a GlobalNetworkPolicy, or a staged one.
type HostPolicy struct {
	Name   string
	Staged bool
	Spec   source.CalicoPolicy
}

// Datagram is one packet's way past the node.
type Datagram struct {
	// In and Out are links. They are empty for the node itself, and PodLink for the pod. DialledOut is Out before translation.
	In, Out, DialledOut string
	From, Dialled, To   netip.AddrPort
}

// PodLink stands for the pod's link, whatever its name.
const PodLink = "pod"

// The ports that random rules and datagrams have.
var (
	HostSourcePorts      = []uint16{1000, 1001, 1002}
	HostDestinationPorts = []uint16{90, 91}
)

// Tell gives a cluster the world, and returns the node's settings.
func (w HostWorld) Tell(cluster *policy.Cluster) (policy.HostSettings, error) {
	var endpoints []*policy.HostEndpoint
	for _, e := range w.Endpoints {
		spec := source.HostEndpoint{Node: e.Node, InterfaceName: e.Link, Profiles: e.Profiles, Ports: cni.JSON(e.Ports)}
		for _, addr := range e.Addresses {
			spec.ExpectedIPs = append(spec.ExpectedIPs, addr.String())
		}
		endpoints = append(endpoints, spec.Translate(e.Name, e.Labels))
	}
	cluster.SetHostEndpoints(endpoints)
	cluster.SetHostLinks(w.Links)
	tiers := map[string]policy.Tier{}
	for name, tier := range w.Tiers {
		tiers[name] = tier.Translate(name)
	}
	cluster.SetTiers(tiers)
	var enforced, staged []*policy.Policy
	for _, p := range w.Policies {
		if meta := (source.Meta{Name: p.Name}); p.Staged {
			staged = append(staged, source.StagedGlobalNetworkPolicy{CalicoPolicy: p.Spec}.Translate(meta))
		} else {
			enforced = append(enforced, source.GlobalNetworkPolicy{CalicoPolicy: p.Spec}.Translate(meta))
		}
	}
	cluster.SetPolicies(source.GlobalNetworkPolicy{}.Kind(), "", enforced)
	cluster.SetPolicies(source.StagedGlobalNetworkPolicy{}.Kind(), "", staged)
	return source.HostConfiguration{
		FailsafeInboundHostPorts: cni.JSON(w.Inbound), FailsafeOutboundHostPorts: cni.JSON(w.Outbound),
	}.Translate()
}

// Judge says whether a datagram passes, and whether it does so untracked. With staged, the staged policies count too.
func (w HostWorld) Judge(d Datagram, staged bool) (allowed, untracked bool) {
	if !staged {
		w.Policies = slices.DeleteFunc(slices.Clone(w.Policies), func(p HostPolicy) bool { return p.Staged })
	}
	raw := func(p source.CalicoPolicy) bool { return p.DoNotTrack }
	preDNAT := func(p source.CalicoPolicy) bool { return p.PreDNAT }
	normal := func(p source.CalicoPolicy) bool { return !p.DoNotTrack && !p.PreDNAT }
	forward := func(p source.CalicoPolicy) bool { return normal(p) && p.ApplyOnForward }
	all := w.endpointOf("*")
	in, out := cmp.Or(w.endpointOf(d.In), all), cmp.Or(w.endpointOf(d.Out), all)
	// ownTraffic is the filter table's chain of an endpoint.
	ownTraffic := func(e *HostEndpoint, direction string) bool {
		verdict := w.verdict(e, direction, normal, d.From, d.To)
		return e == nil || verdict == "Allow" || verdict == "" && len(e.Profiles) > 0 && e.Profiles[0] == "projectcalico-default-allow"
	}

	if d.In == "" {
		early := ""
		if !isFailsafe(w.Outbound, d.Dialled.Port(), d.Dialled) && !isFailsafe(w.Inbound, d.From.Port(), d.Dialled) {
			early = w.verdict(w.endpointOf(d.DialledOut), "Egress", raw, d.From, d.Dialled)
		}
		if early != "" {
			return early == "Allow", early == "Allow"
		}
		return d.Out == PodLink || isFailsafe(w.Outbound, d.To.Port(), d.To) || ownTraffic(out, "Egress"), false
	}

	early, failsafe := "", isFailsafe(w.Inbound, d.Dialled.Port(), d.From)
	if !failsafe && !isFailsafe(w.Outbound, d.From.Port(), d.From) {
		early = w.verdict(w.endpointOf(d.In), "Ingress", raw, d.From, d.Dialled)
	}
	if untracked = early == "Allow"; early == "" && !failsafe {
		// Felix dispatches only to the endpoints that have such a policy.
		e := in
		if len(w.policiesOf(e, "Ingress", preDNAT)) == 0 {
			e = all
		}
		early = w.verdict(e, "Ingress", preDNAT, d.From, d.Dialled)
	}
	switch {
	case early == "Deny":
		return false, false
	case d.Out == "":
		return d.In == PodLink || early == "Allow" || isFailsafe(w.Inbound, d.To.Port(), d.From) || ownTraffic(in, "Ingress"), untracked
	}
	return (early == "Allow" || w.verdict(in, "Ingress", forward, d.From, d.To) != "Deny") &&
		w.verdict(out, "Egress", forward, d.From, d.To) != "Deny", untracked
}

func isFailsafe(failsafe []HostPort, port uint16, peer netip.AddrPort) bool {
	return slices.ContainsFunc(failsafe, func(p HostPort) bool {
		return p.Protocol == "UDP" && p.Port == port && (p.Net == "" || netip.MustParsePrefix(p.Net).Contains(peer.Addr()))
	})
}

func (w HostWorld) endpointOf(link string) (first *HostEndpoint) {
	for _, e := range w.Endpoints {
		byAddress := e.Link == "" && slices.ContainsFunc(e.Addresses, func(a netip.Addr) bool { return slices.Contains(w.Links[link], a) })
		if e.Node == w.Node && (link != "" && e.Link == link || byAddress) && (first == nil || e.Name < first.Name) {
			first = &e
		}
	}
	return first
}

func (w HostWorld) policiesOf(e *HostEndpoint, direction string, counts func(source.CalicoPolicy) bool) (all []source.CalicoPolicy) {
	for _, p := range w.Policies {
		if e != nil && counts(p.Spec) && slices.Contains(p.Spec.Types, direction) && hostSelects(p.Spec.Selector, e.Labels) {
			all = append(all, p.Spec)
		}
	}
	slices.SortFunc(all, func(a, b source.CalicoPolicy) int {
		return cmp.Or(cmp.Compare(*w.Tiers[a.Tier].Order, *w.Tiers[b.Tier].Order), cmp.Compare(*a.Order, *b.Order))
	})
	return all
}

// verdict returns Allow, Deny, or nothing.
func (w HostWorld) verdict(e *HostEndpoint, direction string, counts func(source.CalicoPolicy) bool, from, to netip.AddrPort) string {
	policies, passed := w.policiesOf(e, direction, counts), ""
	for i, p := range policies {
		for _, rule := range map[string][]source.CalicoRule{"Ingress": p.Ingress, "Egress": p.Egress}[direction] {
			if p.Tier == passed || !w.matches(rule.Source, from) || !w.matches(rule.Destination, to) {
				continue
			} else if rule.Action != "Pass" {
				return rule.Action
			}
			passed = p.Tier
		}
		endsTier := i == len(policies)-1 || policies[i+1].Tier != p.Tier
		if endsTier && p.Tier != passed && !p.DoNotTrack && !p.PreDNAT && w.Tiers[p.Tier].DefaultAction != "Pass" {
			return "Deny"
		}
	}
	return ""
}

func hostSelects(selector string, labels policy.Labels) bool {
	if key, value, compares := strings.Cut(selector, " == "); compares {
		return "'"+labels[key]+"'" == value
	}
	return labels[strings.TrimSuffix(strings.TrimPrefix(selector, "has("), ")")] != ""
}

func (w HostWorld) matches(rule source.EntityRule, end netip.AddrPort) bool {
	picked := slices.DeleteFunc(append(slices.Clone(w.Endpoints), HostEndpoint{Labels: w.Pod.Labels, Addresses: w.Pod.Addresses}),
		func(e HostEndpoint) bool {
			return !slices.Contains(e.Addresses, end.Addr()) || rule.Selector != "" && !hostSelects(rule.Selector, e.Labels)
		})
	onPort := slices.ContainsFunc(rule.Ports, func(port source.PortID) bool {
		return port.Number == int64(end.Port()) || slices.ContainsFunc(picked, func(e HostEndpoint) bool {
			return slices.Contains(e.Ports, HostPort{Name: port.Name, Protocol: "UDP", Port: end.Port()})
		})
	})
	inNets := slices.ContainsFunc(rule.Nets, func(net string) bool { return netip.MustParsePrefix(net).Contains(end.Addr()) })
	return (rule.Selector == "" || len(picked) > 0) && (rule.Ports == nil || onPort) && (rule.Nets == nil || inNets)
}

// HostWorld returns the node, links and pod of a world under random endpoints and policies. far has the addresses of an
// endpoint on another node. No policy selects that one, or the pod.
func (d *Dice) HostWorld(w HostWorld, far []netip.Addr) HostWorld {
	named := func() []HostPort {
		return []HostPort{{Name: "web", Protocol: "UDP", Port: Pick(d, HostDestinationPorts...)}}
	}
	allow := []string{"projectcalico-default-allow"}
	w.Endpoints = []HostEndpoint{{Name: "far", Node: "far", Link: "*", Addresses: far, Profiles: allow, Ports: named(),
		Labels: policy.Labels{"role": Pick(d, "a", "b")}}}
	for i := range 1 + d.IntN(4) {
		link := Pick(d, "eth0", "eth1")
		e := HostEndpoint{Name: fmt.Sprintf("%c-%d", 'a'+d.IntN(26), i), Node: w.Node, Link: Pick(d, link, link, "", "*"), Ports: named(),
			Labels: policy.Labels{"host": Pick(d, "a", "b"), "role": Pick(d, "a", "b")}, Addresses: w.Links[link][d.IntN(2):],
			Profiles: Pick(d, allow, allow, allow, nil, []string{"missing", allow[0]})}
		w.Endpoints = append(w.Endpoints, e)
	}
	w.Tiers = map[string]source.CalicoTier{
		"first": {Order: new(1.0), DefaultAction: Pick(d, "Deny", "Pass", "Pass")}, "default": {Order: new(1e6), DefaultAction: "Deny"},
	}
	w.Policies = nil
	for i, order := range d.Perm(1 + d.IntN(6)) {
		w.Policies = append(w.Policies, HostPolicy{fmt.Sprint("policy", i), d.IntN(6) == 0, d.hostPolicy(float64(order))})
	}
	failsafe := func() HostPort {
		return HostPort{Protocol: Pick(d, "UDP", "UDP", "TCP"), Port: Pick[uint16](d, 90, 91, 1001), Net: Pick(d, "", d.hostNet(), d.hostNet())}
	}
	w.Inbound, w.Outbound = append(upTo(d, 1, failsafe), HostPort{Protocol: "TCP", Port: 22}), append([]HostPort{}, upTo(d, 1, failsafe)...)
	return w
}

func (d *Dice) hostNet() string {
	addr := Pick(d, d.Addresses...)
	return netip.PrefixFrom(addr, Pick(d, addr.BitLen(), addr.BitLen()/4)).Masked().String()
}

func (d *Dice) hostPolicy(order float64) source.CalicoPolicy {
	p := source.CalicoPolicy{Tier: Pick(d, "first", "default"), Order: &order, ApplyOnForward: d.IntN(3) > 0,
		Selector: Pick(d, "has(host)", "has(host)", "host == 'a'", "host == 'b'"),
		Types:    Pick(d, []string{"Ingress"}, []string{"Egress"}, []string{"Ingress", "Egress"})}
	switch d.IntN(4) {
	case 0:
		p.DoNotTrack, p.ApplyOnForward = true, true
	case 1:
		p.PreDNAT, p.ApplyOnForward, p.Types = true, true, []string{"Ingress"}
	}
	rule := func() source.CalicoRule {
		r := source.CalicoRule{Action: Pick(d, "Allow", "Allow", "Allow", "Deny", "Deny", "Pass"), Protocol: source.PortID{Name: "UDP"}}
		switch end := Pick(d, &r.Source, &r.Destination); d.IntN(4) {
		case 0:
			end.Nets = []string{d.hostNet()}
		case 1:
			end.Selector = Pick(d, "role == 'a'", "role == 'b'", "has(host)")
		}
		number := source.PortID{Number: int64(Pick(d, HostDestinationPorts...))}
		r.Destination.Ports = Pick(d, nil, []source.PortID{number}, []source.PortID{number}, []source.PortID{{Name: "web"}})
		r.Source.Ports = Pick(d, nil, nil, nil, []source.PortID{{Number: int64(Pick(d, HostSourcePorts...))}})
		return r
	}
	if slices.Contains(p.Types, "Ingress") {
		p.Ingress = append(upTo(d, 2, rule), rule())
	}
	if slices.Contains(p.Types, "Egress") {
		p.Egress = append(upTo(d, 2, rule), rule())
	}
	return p
}
