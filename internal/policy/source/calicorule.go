package source

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/selector"
	"github.com/cleatnet/cleat/internal/policy"
)

// CalicoRule matches what passes all of its fields.
type CalicoRule struct {
	Action      string          `json:"action"`
	IPVersion   int             `json:"ipVersion,omitempty"`
	Protocol    PortID          `json:"protocol,omitzero"`
	NotProtocol PortID          `json:"notProtocol,omitzero"`
	ICMP        *ICMPFields     `json:"icmp,omitempty"`
	NotICMP     *ICMPFields     `json:"notICMP,omitempty"`
	Source      EntityRule      `json:"source,omitzero"`
	Destination EntityRule      `json:"destination,omitzero"`
	HTTP        json.RawMessage `json:"http,omitempty"`
	// Metadata has only remarks.
	Metadata json.RawMessage `json:"metadata,omitempty"`

	decodeErr error
}

// UnmarshalJSON leaves any fault to the translation.
func (r *CalicoRule) UnmarshalJSON(text []byte) error {
	type plain CalicoRule
	r.decodeErr = decodeStrictly(text, (*plain)(r))
	return nil
}

// ICMPFields is a type of message, and perhaps a code.
type ICMPFields struct {
	Type *uint8 `json:"type,omitempty"`
	Code *uint8 `json:"code,omitempty"`
}

// EntityRule is what a rule asks of one end of a connection.
type EntityRule struct {
	Nets              []string             `json:"nets,omitempty"`
	NotNets           []string             `json:"notNets,omitempty"`
	Selector          string               `json:"selector,omitempty"`
	NotSelector       string               `json:"notSelector,omitempty"`
	NamespaceSelector string               `json:"namespaceSelector,omitempty"`
	Ports             []PortID             `json:"ports,omitempty"`
	NotPorts          []PortID             `json:"notPorts,omitempty"`
	ServiceAccounts   *ServiceAccountMatch `json:"serviceAccounts,omitempty"`
	Services          *ServiceMatch        `json:"services,omitempty"`
}

// ServiceAccountMatch picks the pods whose account has one of the names, and passes the selector.
type ServiceAccountMatch struct {
	Names    []string `json:"names,omitempty"`
	Selector string   `json:"selector,omitempty"`
}

// ServiceMatch picks a Service's endpoints. As a destination, it has their ports too.
type ServiceMatch struct {
	Name      string `json:"name,omitempty"`
	Namespace string `json:"namespace,omitempty"`
}

// ruleBuilder collects the conditions of a rule, and its first fault.
type ruleBuilder struct {
	policy.Rule
	// namespace is the policy's.
	namespace string
	err       error
}

func (b *ruleBuilder) fail(err error) { b.err = cmp.Or(b.err, err) }

func (b *ruleBuilder) require(test policy.Condition) { b.Conditions = append(b.Conditions, test) }

// only limits the rule to a family.
func (b *ruleBuilder) only(family kernel.Family) {
	if b.Family != 0 && b.Family != family {
		b.Peers = []policy.Peer{{}}
	}
	b.Family = family
}

// translate returns the rule's action even with an error.
func (r CalicoRule) translate(namespace string) (policy.Rule, error) {
	b := ruleBuilder{Rule: policy.Rule{Action: policy.Action(strings.ToLower(r.Action))}, namespace: namespace}
	switch {
	case !slices.Contains([]policy.Action{policy.Allow, policy.Deny, policy.Pass, policy.Log}, b.Action):
		return policy.Rule{}, fmt.Errorf("the action %.40q is not Allow, Deny, Pass or Log", r.Action)
	case r.decodeErr != nil:
		b.fail(fmt.Errorf("this version of Cleat cannot read it (%.200w)", r.decodeErr))
	case r.HTTP != nil && string(r.HTTP) != "null":
		b.fail(errors.New("http needs a proxy beside each pod, which Cleat does not have"))
	case r.IPVersion == 4 || r.IPVersion == 6:
		b.only(map[int]kernel.Family{4: kernel.IPv4, 6: kernel.IPv6}[r.IPVersion])
	case r.IPVersion != 0:
		b.fail(fmt.Errorf("the ipVersion %d is not 4 or 6", r.IPVersion))
	}
	family, isICMP := icmpFamilies[b.protocol(r.Protocol)]
	if b.Protocol = b.protocol(r.Protocol); isICMP {
		b.only(family)
	}
	if number := b.protocol(r.NotProtocol); number != 0 {
		b.require(policy.Condition{Not: true, Protocol: number})
	}
	b.icmp(r.ICMP, false)
	b.icmp(r.NotICMP, true)
	// To compare a port costs less than to look up an address, so the ports come first.
	b.ports(r.Destination, policy.Destination)
	b.ports(r.Source, policy.Source)
	b.addresses(r.Source, policy.Source)
	b.addresses(r.Destination, policy.Destination)
	return b.Rule, b.err
}

var (
	protocolNumbers = map[string]uint8{
		"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP, "udplite": unix.IPPROTO_UDPLITE,
		"icmp": unix.IPPROTO_ICMP, "icmpv6": unix.IPPROTO_ICMPV6,
	}
	icmpFamilies = map[uint8]kernel.Family{unix.IPPROTO_ICMP: kernel.IPv4, unix.IPPROTO_ICMPV6: kernel.IPv6}
)

// protocol returns zero if none is written.
func (b *ruleBuilder) protocol(written PortID) uint8 {
	text := written.text()
	if number, err := strconv.ParseUint(text, 10, 8); err == nil && number > 0 {
		return uint8(number)
	}
	number, known := protocolNumbers[strings.ToLower(text)]
	if !known && written != (PortID{}) {
		b.fail(fmt.Errorf("the protocol %.40q is not TCP, UDP, SCTP, UDPLite, ICMP, ICMPv6 or a number from 1 to 255", text))
	}
	return number
}

// text returns it as Calico reads it, to which a number and a string of digits are the same.
func (p PortID) text() string {
	if p.Number != 0 {
		return strconv.FormatInt(p.Number, 10)
	}
	return p.Name + p.Invalid
}

func (b *ruleBuilder) icmp(fields *ICMPFields, not bool) {
	switch _, isICMP := icmpFamilies[b.Protocol]; {
	case fields == nil || *fields == ICMPFields{}:
	case fields.Type == nil:
		b.fail(errors.New("an ICMP code needs a type"))
	case !isICMP:
		b.fail(errors.New("an ICMP type needs the protocol ICMP or ICMPv6"))
	default:
		b.require(policy.Condition{Not: not, ICMP: &policy.ICMP{Type: *fields.Type, Code: fields.Code}})
	}
}

var (
	portRangePattern = regexp.MustCompile(`^(\d+)(?::(\d+))?$`)
	portNamePattern  = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^[\w.-]{1,128}$`)
	})
)

func (b *ruleBuilder) ports(e EntityRule, end policy.End) {
	for i, list := range [][]PortID{e.Ports, e.NotPorts} {
		if len(list) == 0 {
			continue
		}
		ports := new(policy.Ports)
		for _, port := range list {
			b.addPort(ports, port.text())
		}
		if ports.Names != nil {
			// A name counts only on what the end's selectors pick.
			ports.Owners = b.picked(e)
		}
		b.require(policy.Condition{Not: i > 0, End: end, Ports: ports})
	}
}

func (b *ruleBuilder) addPort(ports *policy.Ports, text string) {
	ends := portRangePattern.FindStringSubmatch(text)
	if ends == nil {
		if ports.Names = append(ports.Names, text); !portNamePattern().MatchString(text) {
			b.fail(fmt.Errorf("the port %.40q is not a number, a range such as 80:89, or a name", text))
		}
		return
	}
	// The digits fail to parse only if they are too many, and then give the largest number.
	first, _ := strconv.ParseUint(ends[1], 10, 32)
	last, _ := strconv.ParseUint(cmp.Or(ends[2], ends[1]), 10, 32)
	if last < first || last > math.MaxUint16 {
		b.fail(fmt.Errorf("the port %.40q is not a number or a range up to 65535", text))
	} else if !policy.HasPorts(b.Protocol) {
		b.fail(errors.New("a port's number needs the protocol TCP, UDP, SCTP or UDPLite"))
	}
	ports.Numbers = append(ports.Numbers, policy.PortRange{First: uint16(first), Last: uint16(last)})
}

func (b *ruleBuilder) addresses(e EntityRule, end policy.End) {
	b.nets(e.Nets, end, false)
	b.nets(e.NotNets, end, true)
	if len(b.terms(e)) > 0 {
		b.require(policy.Condition{End: end, Peers: b.picked(e)})
	} else if e.NotSelector != "" {
		// Alone, in a global policy, it also matches the addresses that have no labels at all.
		b.require(policy.Condition{Not: true, End: end, Peers: peersOf("", b.selector("notSelector", e.NotSelector))})
	}
	if e.Services == nil {
		return
	}
	namespace := cmp.Or(e.Services.Namespace, b.namespace)
	if namespace == "" || e.Services.Name == "" {
		b.fail(errors.New("services needs a name, and in a global policy a namespace"))
	}
	endpoints := []policy.Peer{{Sets: &policy.Sets{Service: namespace + "/" + e.Services.Name}}}
	if end == policy.Source {
		b.require(policy.Condition{End: end, Peers: endpoints})
	} else {
		b.require(policy.Condition{End: end, Ports: &policy.Ports{Names: []string{endpointPort}, Owners: endpoints}})
	}
}

// nets also limits the rule to the families that the list has. Calico does so even for notNets.
func (b *ruleBuilder) nets(nets []string, end policy.End, not bool) {
	ranges, err := rangesOfNets(nets)
	if b.fail(err); len(ranges) == 0 {
		return
	}
	if family := kernel.FamilyOf(ranges[0].First); family == kernel.FamilyOf(ranges[len(ranges)-1].First) {
		b.only(family)
	}
	b.require(policy.Condition{Not: not, End: end, Peers: []policy.Peer{{Ranges: ranges}}})
}

// rangesOfNets reads networks and single addresses. With an error, it returns those that it can read.
func rangesOfNets(nets []string) (all []policy.Range, firstErr error) {
	for _, text := range nets {
		if addr, err := netip.ParseAddr(text); err == nil && addr.Zone() == "" {
			text = kernel.SingleIP(addr).String()
		}
		ranges, err := rangesOf(text)
		all, firstErr = append(all, ranges...), cmp.Or(firstErr, err)
	}
	return policy.Merged(all), firstErr
}

func (b *ruleBuilder) selector(field, text string) selector.Selector {
	parsed, err := parseSelector(field, text)
	b.fail(err)
	return parsed
}

// terms returns what a pod or a set must pass to be picked. There are none if the end need not be one of those.
func (b *ruleBuilder) terms(e EntityRule) (terms []selector.Selector) {
	accounts := cmp.Or(e.ServiceAccounts, new(ServiceAccountMatch))
	if len(accounts.Names) > 0 {
		terms = append(terms, selector.In(accountLabel, accounts.Names...))
	}
	if accounts.Selector != "" {
		terms = append(terms, b.selector("serviceAccounts.selector", accounts.Selector).Prefixed(accountPrefix))
	}
	if e.Selector != "" {
		terms = append(terms, b.selector("selector", e.Selector))
	}
	if namespaced := selector.Has(namespaceLabel); e.NamespaceSelector != "" {
		namespaces := b.selector("namespaceSelector", e.NamespaceSelector).Prefixed(namespacePrefix)
		terms = slices.Insert(terms, 0, namespaces.ReplacingAll(namespaced).ReplacingGlobal(selector.Not(namespaced)))
	} else if b.namespace != "" && (terms != nil || e.NotSelector != "") {
		terms = slices.Insert(terms, 0, selector.In(namespaceLabel, b.namespace))
	}
	if terms != nil && e.NotSelector != "" {
		terms = append(terms, selector.Not(b.selector("notSelector", e.NotSelector)))
	}
	return terms
}

// picked returns the pods and the sets that pass an end's terms.
func (b *ruleBuilder) picked(e EntityRule) []policy.Peer {
	terms, namespace := b.terms(e), ""
	if terms != nil && e.NamespaceSelector == "" {
		namespace = b.namespace
	}
	peers := peersOf(namespace, terms...)
	if b.selector("namespaceSelector", e.NamespaceSelector).String() == "global()" {
		// No pod can pass, so an address that may be any pod's is in no doubt.
		return slices.DeleteFunc(peers, func(p policy.Peer) bool { return p.Pods != nil })
	}
	return peers
}

// peersOf takes the one namespace whose pods can pass the terms, if there is such a limit.
func peersOf(namespace string, terms ...selector.Selector) []policy.Peer {
	filter := filterOf(terms...)
	return []policy.Peer{{Pods: &policy.Pods{Namespace: namespace, Filter: filter}}, {Sets: &policy.Sets{Filter: filter}}}
}
