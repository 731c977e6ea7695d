package source

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// HostEndpoint is the specification of Calico's HostEndpoint.
type HostEndpoint struct {
	Node, InterfaceName   string
	ExpectedIPs, Profiles []string
	Ports                 json.RawMessage
}

// profileTier follows every other.
var profileTier = policy.Tier{Name: "profiles", Order: math.MaxFloat64, Default: policy.Deny}

// Translate leaves out what cannot be read, and says so in the result's Faults.
func (h HostEndpoint) Translate(name string, labels policy.Labels) *policy.HostEndpoint {
	e := &policy.HostEndpoint{Name: name, Node: h.Node, Link: h.InterfaceName, Labels: labels}
	fault := func(format string, args ...any) { e.Faults = append(e.Faults, fmt.Sprintf(format, args...)) }
	for _, text := range h.ExpectedIPs {
		if addr, err := netip.ParseAddr(text); err != nil || addr.Zone() != "" {
			fault("%.60q in expectedIPs is not an IP address, and is left out", text)
		} else {
			e.Addresses = append(e.Addresses, addr.Unmap())
		}
	}
	switch {
	case len(e.Link) >= unix.IFNAMSIZ || strings.ContainsAny(e.Link, "\x00/ ") || e.Link != policy.AllLinks && strings.Contains(e.Link, "*"):
		fault("the interfaceName %.60q is neither a link's name nor *, so the endpoint protects no link", e.Link)
		e.Node = ""
	case e.Link == "lo":
		fault("no policy applies to the loopback link, so the endpoint protects no link")
	case e.Link == "" && len(e.Addresses) == 0:
		fault("it has no interfaceName and no expectedIPs, so it protects no link")
	}
	var ports []hostPort
	if h.Ports != nil {
		if err := json.Unmarshal(h.Ports, &ports); err != nil {
			fault("its ports cannot all be read: %.200v", err)
		}
	}
	for _, port := range ports {
		if protocol, number, err := port.parse(); err != nil || number == 0 {
			fault("the port %.60q needs the protocol TCP, UDP or SCTP and a number from 1 to 65535, and is left out", port.Name)
		} else {
			e.Ports = append(e.Ports, policy.NamedPort{Name: port.Name, Protocol: protocol, Number: number})
		}
	}
	e.Profile = h.profile(name, fault)
	return e
}

// profile returns the first that has a rule. With Kubernetes as its store, Calico has only profiles that it makes itself.
// One that is missing denies everything.
func (h HostEndpoint) profile(endpoint string, fault func(string, ...any)) *policy.Policy {
	p := &policy.Policy{ID: policy.ID{Kind: policy.HostEndpointKind, Name: endpoint}, Tier: profileTier, Host: new(policy.HostScope),
		Rules: map[policy.Direction][]policy.Rule{policy.Ingress: nil, policy.Egress: nil}}
	for _, name := range h.Profiles {
		ofNamespace, ofAccount := strings.HasPrefix(name, "kns."), strings.HasPrefix(name, "ksa.")
		if ofNamespace || ofAccount {
			fault("it does not inherit the labels of the profile %.60q; give it those that policies select", name)
		}
		if ofAccount {
			continue
		} else if !ofNamespace && name != "projectcalico-default-allow" {
			fault("there is no profile %.60q, so what no policy allows is denied", name)
			break
		}
		p.ID = policy.ID{Kind: "Profile", Name: name}
		for _, d := range policy.Directions {
			p.Rules[d] = []policy.Rule{{Action: policy.Allow}}
		}
		break
	}
	return p
}

// hostPort is an endpoint's named port, or a failsafe port.
type hostPort struct {
	Name, Net string
	// Protocol is a name or a number.
	Protocol any
	Port     int64
}

func (p hostPort) parse() (ledger.Protocol, uint16, error) {
	name := ""
	if p.Protocol != nil {
		name = fmt.Sprint(p.Protocol)
	}
	if number, err := strconv.ParseUint(name, 10, 8); err == nil {
		name = string(ledger.ProtocolOf(uint8(number)))
	}
	port, err := allPorts(name)
	if err == nil && (p.Port < 0 || p.Port > math.MaxUint16) {
		err = fmt.Errorf("%d is not a port", p.Port)
	}
	return port.Protocol, uint16(p.Port), err
}

// HostConfiguration is what a FelixConfiguration says about a node's own traffic.
type HostConfiguration struct {
	// A list that is missing has its default, and one that is empty has no port.
	FailsafeInboundHostPorts, FailsafeOutboundHostPorts json.RawMessage
	DefaultEndpointToHostAction                         string
	IPv6Support                                         *bool
}

// Translate never fails. A list of failsafe ports that cannot all be read keeps the default ports too, since a mistake there
// must not lock anybody out. The error says so.
func (c HostConfiguration) Translate() (policy.HostSettings, error) {
	defaultIn, defaultOut := defaultPorts([]uint16{22}, []uint16{68}), defaultPorts(nil, []uint16{53, 67})
	in, inErr := failsafePorts(c.FailsafeInboundHostPorts, "failsafeInboundHostPorts", defaultIn)
	out, outErr := failsafePorts(c.FailsafeOutboundHostPorts, "failsafeOutboundHostPorts", defaultOut)
	// Many clusters have their API server at this port.
	https := []policy.FailsafePort{{Protocol: ledger.TCP, Number: 443}}
	return policy.HostSettings{
		Failsafe:     policy.PortLists{policy.Ingress: in, policy.Egress: out},
		Rescue:       policy.PortLists{policy.Ingress: slices.Concat(defaultIn, https), policy.Egress: slices.Concat(defaultOut, https)},
		SkipIPv6:     c.IPv6Support != nil && !*c.IPv6Support,
		DenyFromPods: strings.EqualFold(c.DefaultEndpointToHostAction, "Drop"),
	}, errors.Join(inErr, outErr)
}

func failsafePorts(text json.RawMessage, key string, defaults []policy.FailsafePort) (all []policy.FailsafePort, err error) {
	var list *[]hostPort
	if text != nil {
		err = json.Unmarshal(text, &list)
	}
	for i := 0; list != nil && i < len(*list); i++ {
		port, portErr := (*list)[i].failsafe()
		if err = errors.Join(err, portErr); portErr == nil {
			all = append(all, port)
		}
	}
	if err != nil {
		err = fmt.Errorf("FelixConfiguration's %s cannot all be read, so the default ports stay open too: %w", key, err)
	} else if list != nil {
		return all, nil
	}
	return append(all, defaults...), err
}

// defaultPorts adds to one direction's ports those that both have: BGP's, etcd's, Typha's and the API server's.
func defaultPorts(tcp, udp []uint16) (all []policy.FailsafePort) {
	for _, number := range append(tcp, 179, 2379, 2380, 5473, 6443, 6666, 6667) {
		all = append(all, policy.FailsafePort{Protocol: ledger.TCP, Number: number})
	}
	for _, number := range udp {
		all = append(all, policy.FailsafePort{Protocol: ledger.UDP, Number: number})
	}
	return all
}

func (p hostPort) failsafe() (port policy.FailsafePort, err error) {
	if port.Protocol, port.Number, err = p.parse(); err != nil || p.Net == "" {
		return port, err
	} else if addr, err := netip.ParseAddr(p.Net); err == nil {
		port.Peers = kernel.SingleIP(addr)
		return port, nil
	}
	network, err := netip.ParsePrefix(p.Net)
	port.Peers = network.Masked()
	return port, err
}
