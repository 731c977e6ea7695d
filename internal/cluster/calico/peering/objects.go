package peering

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"time"

	strictjson "sigs.k8s.io/json"

	"github.com/cleatnet/cleat/internal/base/selector"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// The kinds' names in the API's paths.
const (
	ConfigurationResource = "bgpconfigurations"
	PeerResource          = "bgppeers"
	FilterResource        = "bgpfilters"
)

// Configuration is the spec of a BGPConfiguration.
type Configuration struct {
	ASNumber               ASNumber  `json:"asNumber"`
	NodeToNodeMeshEnabled  *bool     `json:"nodeToNodeMeshEnabled"`
	NodeMeshPassword       *Password `json:"nodeMeshPassword"`
	NodeMeshMaxRestartTime Seconds   `json:"nodeMeshMaxRestartTime"`
	ListenPort             uint16    `json:"listenPort"`
	BindMode               string    `json:"bindMode"`

	ServiceClusterIPs              []ServiceRange `json:"serviceClusterIPs"`
	ServiceExternalIPs             []ServiceRange `json:"serviceExternalIPs"`
	ServiceLoadBalancerIPs         []ServiceRange `json:"serviceLoadBalancerIPs"`
	ServiceLoadBalancerAggregation string         `json:"serviceLoadBalancerAggregation"`

	Communities []struct {
		Name  string `json:"name"`
		Value string `json:"value"`
	} `json:"communities"`
	PrefixAdvertisements []struct {
		CIDR        calico.CIDR `json:"cidr"`
		Communities []string    `json:"communities"`
	} `json:"prefixAdvertisements"`

	IgnoredInterfaces       []string `json:"ignoredInterfaces"`
	IPv4NormalRoutePriority uint32   `json:"ipv4NormalRoutePriority"`
	IPv6NormalRoutePriority uint32   `json:"ipv6NormalRoutePriority"`
	ProgramClusterRoutes    string   `json:"programClusterRoutes"`

	// LogSeverityScreen is about BIRD's log, so nothing reads it.
	LogSeverityScreen        string `json:"logSeverityScreen"`
	LocalWorkloadPeeringIPV4 string `json:"localWorkloadPeeringIPV4"`
	LocalWorkloadPeeringIPV6 string `json:"localWorkloadPeeringIPV6"`

	unknown []string
}

// UnmarshalJSON implements json.Unmarshaler.
func (c *Configuration) UnmarshalJSON(text []byte) (err error) {
	type plain Configuration
	c.unknown, err = decode(text, (*plain)(c))
	return err
}

// ServiceRange is a range of Services' addresses.
type ServiceRange struct {
	CIDR calico.CIDR `json:"cidr"`
}

// Peer is the spec of a BGPPeer.
type Peer struct {
	Node         string   `json:"node"`
	NodeSelector string   `json:"nodeSelector"`
	PeerIP       Endpoint `json:"peerIP"`
	PeerSelector string   `json:"peerSelector"`
	ASNumber     ASNumber `json:"asNumber"`

	LocalASNumber            ASNumber   `json:"localASNumber"`
	NumAllowedLocalASNumbers uint8      `json:"numAllowedLocalASNumbers"`
	KeepOriginalNextHop      bool       `json:"keepOriginalNextHop"`
	NextHopMode              NextHop    `json:"nextHopMode"`
	Password                 *Password  `json:"password"`
	SourceAddress            string     `json:"sourceAddress"`
	MaxRestartTime           Seconds    `json:"maxRestartTime"`
	KeepaliveTime            Seconds    `json:"keepaliveTime"`
	TTLSecurity              uint8      `json:"ttlSecurity"`
	ReachableBy              netip.Addr `json:"reachableBy"`
	Filters                  []string   `json:"filters"`
	ReversePeering           string     `json:"reversePeering"`
	LocalWorkloadSelector    string     `json:"localWorkloadSelector"`

	// nodes and peers are the selectors, parsed.
	nodes, peers selector.Selector
	unknown      []string
}

// UnmarshalJSON implements json.Unmarshaler.
func (p *Peer) UnmarshalJSON(text []byte) (err error) {
	type plain Peer
	if p.unknown, err = decode(text, (*plain)(p)); err != nil {
		return err
	} else if p.nodes, err = selector.Parse(p.NodeSelector); err != nil {
		return fmt.Errorf("nodeSelector: %w", err)
	} else if p.peers, err = selector.Parse(p.PeerSelector); err != nil {
		return fmt.Errorf("peerSelector: %w", err)
	}
	return nil
}

// Password says where a session's password is.
type Password struct {
	SecretKeyRef struct {
		Name string `json:"name"`
		Key  string `json:"key"`
		// Optional lets a session run with no password while the Secret or its key is missing.
		Optional bool `json:"optional"`
	} `json:"secretKeyRef"`
}

// Filter is the spec of a BGPFilter.
type Filter struct {
	ImportV4 []Rule `json:"importV4"`
	ExportV4 []Rule `json:"exportV4"`
	ImportV6 []Rule `json:"importV6"`
	ExportV6 []Rule `json:"exportV6"`

	unknown []string
}

// UnmarshalJSON implements json.Unmarshaler.
func (f *Filter) UnmarshalJSON(text []byte) (err error) {
	type plain Filter
	f.unknown, err = decode(text, (*plain)(f))
	return err
}

// Rule is one of a BGPFilter's.
type Rule struct {
	Action        Action      `json:"action"`
	CIDR          calico.CIDR `json:"cidr"`
	MatchOperator string      `json:"matchOperator"`
	PrefixLength  struct {
		Min int  `json:"min"`
		Max *int `json:"max"`
	} `json:"prefixLength"`
	Source      string `json:"source"`
	Interface   string `json:"interface"`
	PeerType    string `json:"peerType"`
	Communities struct {
		Values []Community `json:"values"`
	} `json:"communities"`
	ASPathPrefix []ASNumber `json:"asPathPrefix"`
	Priority     uint32     `json:"priority"`
	Operations   []struct {
		AddCommunity struct {
			Value Community `json:"value"`
		} `json:"addCommunity"`
		PrependASPath struct {
			Prefix []ASNumber `json:"prefix"`
		} `json:"prependASPath"`
		SetPriority struct {
			Value uint32 `json:"value"`
		} `json:"setPriority"`
	} `json:"operations"`

	unknown []string
}

// UnmarshalJSON implements json.Unmarshaler.
func (r *Rule) UnmarshalJSON(text []byte) (err error) {
	type plain Rule
	r.unknown, err = decode(text, (*plain)(r))
	return err
}

// decode returns the paths of the fields that spec lacks, which a newer Calico may have added.
func decode(text []byte, spec any) (unknown []string, _ error) {
	faults, err := strictjson.UnmarshalStrict(text, spec, strictjson.DisallowUnknownFields)
	for _, fault := range faults {
		if field, ok := errors.AsType[strictjson.FieldError](fault); ok {
			unknown = append(unknown, field.FieldPath())
		}
	}
	return unknown, err
}

// ASNumber is written as a number, or as text in plain or dotted form.
type ASNumber uint32

// UnmarshalJSON implements json.Unmarshaler.
func (n *ASNumber) UnmarshalJSON(text []byte) error {
	if string(text) == "null" {
		return nil
	}
	number, valid := calico.ParseASNumber(strings.Trim(string(text), `"`))
	if !valid {
		return fmt.Errorf("%.40s is not an AS number", text)
	}
	*n = ASNumber(number)
	return nil
}

// Seconds is written as a duration, such as "2m".
type Seconds uint16

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Seconds) UnmarshalText(text []byte) error {
	duration, err := time.ParseDuration(string(text))
	if err != nil || duration < 0 || duration.Seconds() > math.MaxUint16 {
		return fmt.Errorf("%.40q is not a duration of at most 18 hours, such as 120s", text)
	}
	*s = Seconds(math.Round(duration.Seconds()))
	return nil
}

// Endpoint is an address, with a port or without one.
type Endpoint struct{ netip.AddrPort }

// UnmarshalText implements encoding.TextUnmarshaler.
func (e *Endpoint) UnmarshalText(text []byte) error {
	if addr, err := netip.ParseAddr(string(text)); err == nil {
		e.AddrPort = netip.AddrPortFrom(addr, 0)
	} else if err := e.AddrPort.UnmarshalText(text); err != nil {
		return fmt.Errorf("peerIP: %.80q is not an IP address, or one with a port", text)
	}
	if addr := e.Addr(); addr.Zone() != "" || addr.Is4In6() || addr.IsUnspecified() || addr.IsMulticast() {
		return fmt.Errorf("peerIP: %s is not a plain unicast address", addr)
	}
	return nil
}

// Community is a standard community "a:b" or a large one "a:b:c", with no leading zeros.
type Community string

// Large reports whether it is a large community.
func (c Community) Large() bool { return strings.Count(string(c), ":") == 2 }

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *Community) UnmarshalText(text []byte) error {
	parts := strings.Split(string(text), ":")
	bits, known := map[int]int{2: 16, 3: 32}[len(parts)]
	for i, part := range parts {
		number, err := strconv.ParseUint(part, 10, bits)
		if err != nil || !known {
			return fmt.Errorf("%.40q is not a community, such as 65000:1 or 65000:1:2", text)
		}
		parts[i] = strconv.FormatUint(number, 10)
	}
	*c = Community(strings.Join(parts, ":"))
	return nil
}
