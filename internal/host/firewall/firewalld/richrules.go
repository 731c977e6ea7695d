package firewalld

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Pods is what the pod network needs of firewalld.
type Pods struct {
	Networks []netip.Prefix
	// OfCalico are those of the Networks whose pods have links that are named as Calico names them.
	OfCalico []netip.Prefix
	// Former are the ranges that it had before, which may be left in the zone trusted.
	Former []netip.Prefix
	// Uplink leads to the other nodes. Pods may use the host's services that its zone allows.
	Uplink string
	// Segments are those of nodes that reach pods with no tunnel, and so from their own addresses.
	Segments []netip.Prefix
	// KubeletPort is 0 on a host with no kubelet.
	KubeletPort uint16
	// Resolvers are the addresses of a DNS cache on the node.
	Resolvers []netip.Addr
	// HostAddresses is set where kube-proxy makes Services' addresses local, and has all but those.
	HostAddresses []netip.Prefix
}

// notInput finds the rich rules that do more than filter what is sent to the host.
var notInput = regexp.MustCompile(` (masquerade|forward-port|mark|tcp-mss-clamp)( |$)`)

func familyName(addr netip.Addr) string { return kernel.Pick(kernel.FamilyOf(addr), "ipv4", "ipv6") }

// inputRules returns the zone's rich rules, spelt as firewalld spells them. Its target lets the pods' traffic be forwarded,
// and these rules deny pods the host's services that the host's own zone denies to the network.
func (p Pods) inputRules(host settings) []string {
	return append(p.allowRules(host), p.finalRules(host, netip.Prefix{})...)
}

func (p Pods) allowRules(host settings) (rules []string) {
	allow := func(format string, args ...any) {
		rules = append(rules, "rule "+fmt.Sprintf(format, args...)+" accept")
	}
	for _, protocol := range append([]string{"icmp", "ipv6-icmp"}, host.Protocols...) {
		allow("protocol value=%q", protocol)
	}
	if p.KubeletPort != 0 {
		allow(`port port="%d" protocol="tcp"`, p.KubeletPort)
	}
	for _, resolver := range p.Resolvers {
		for _, protocol := range []string{"tcp", "udp"} {
			allow(`family=%q destination address=%q port port="53" protocol=%q`, familyName(resolver), resolver, protocol)
		}
	}
	for element, ports := range map[string][]port{"port": host.Ports, "source-port": host.SourcePorts} {
		for _, port := range ports {
			allow("%s port=%q protocol=%q", element, port.Number, port.Protocol)
		}
	}
	for _, name := range host.Services {
		allow("service name=%q", name)
	}
	return append(rules, slices.DeleteFunc(slices.Clone(host.Rules), func(rule string) bool {
		return notInput.MatchString(rule) || isOwnRule(rule) || ownerRule.MatchString(rule)
	})...)
}

// finalRules returns rich rules that have the effect of the target of the host's zone. With the zero Prefix, they are for
// every source.
func (p Pods) finalRules(host settings, source netip.Prefix) (rules []string) {
	verdict, destinations := "reject", p.HostAddresses
	if host.Target == accept {
		verdict, destinations = "accept", nil
	}
	if len(destinations) == 0 {
		destinations = []netip.Prefix{{}}
	} else if source.IsValid() {
		destinations = kernel.OfFamily(destinations, kernel.FamilyOf(source.Addr()))
	}
	for _, destination := range destinations {
		rule := finalRule
		if either := cmp.Or(source, destination); either.IsValid() {
			rule += fmt.Sprintf(" family=%q", familyName(either.Addr()))
		}
		if source.IsValid() {
			rule += fmt.Sprintf(" source address=%q", source)
		}
		if destination.IsValid() {
			rule += fmt.Sprintf(" destination address=%q", destination)
		}
		rules = append(rules, rule+" "+verdict)
	}
	return rules
}

// segmentRules returns the policy's rich rules.
func (p Pods) segmentRules() (rules []string) {
	for _, segment := range p.Segments {
		rules = append(rules, fmt.Sprintf("rule family=%q source address=%q accept", familyName(segment.Addr()), segment))
	}
	return rules
}
