package firewalld

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/cleatnet/cleat/internal/kernel"
)

// Pods is what the pod network needs of firewalld.
type Pods struct {
	Networks []netip.Prefix
	// Former are the ranges that it had before, which may be left in the zone trusted.
	Former []netip.Prefix
	// Uplink leads to the other nodes. Pods may use what its zone offers.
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

// lastPriority puts a rich rule after all else, and just before the zone's target.
const lastPriority = 32767

// notInput finds the rich rules that do more than filter what is sent to the host.
var notInput = regexp.MustCompile(` (masquerade|forward-port|mark|tcp-mss-clamp)( |$)`)

func familyName(addr netip.Addr) string { return kernel.Pick(kernel.FamilyOf(addr), "ipv4", "ipv6") }

// inputRules returns the zone's rich rules, spelt as firewalld spells them. Its target lets the pods'
// traffic be forwarded, and these keep from them what the host's zone keeps from the network.
func (p Pods) inputRules(host settings) (rules []string) {
	if host.text("target") == accept {
		return nil
	}
	allow := func(format string, args ...any) {
		rules = append(rules, "rule "+fmt.Sprintf(format, args...)+" accept")
	}
	for _, protocol := range append([]string{"icmp", "ipv6-icmp"}, host.list("protocols")...) {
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
	for key, element := range map[string]string{"ports": "port", "source_ports": "source-port"} {
		for _, port := range host.ports(key) {
			allow("%s port=%q protocol=%q", element, port.Number, port.Protocol)
		}
	}
	for _, name := range host.list("services") {
		allow("service name=%q", name)
	}
	rules = append(rules, slices.DeleteFunc(host.list(zoneRules), notInput.MatchString)...)
	for _, address := range p.HostAddresses {
		rules = append(rules, fmt.Sprintf(`rule priority="%d" family=%q destination address=%q reject`, lastPriority, familyName(address.Addr()), address))
	}
	if len(p.HostAddresses) == 0 {
		rules = append(rules, fmt.Sprintf(`rule priority="%d" reject`, lastPriority))
	}
	slices.Sort(rules)
	return slices.Compact(rules)
}

// segmentRules returns the policy's rich rules.
func (p Pods) segmentRules() (rules []string) {
	for _, segment := range p.Segments {
		rules = append(rules, fmt.Sprintf("rule family=%q source address=%q accept", familyName(segment.Addr()), segment))
	}
	return rules
}
