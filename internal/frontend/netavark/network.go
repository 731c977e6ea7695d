package netavark

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// network is Podman's description of a network.
type network struct {
	Name        string            `json:"name"`
	ID          string            `json:"id"`
	Interface   string            `json:"network_interface"`
	Subnets     []subnet          `json:"subnets"`
	Routes      []route           `json:"routes"`
	IPv6        bool              `json:"ipv6_enabled"`
	Internal    bool              `json:"internal"`
	DNSServers  []string          `json:"network_dns_servers"`
	Options     map[string]string `json:"options"`
	IPAMOptions map[string]string `json:"ipam_options"`
}

type subnet struct {
	Subnet  netip.Prefix `json:"subnet"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	// LeaseRange is only passed back to Podman, which allocates the addresses.
	LeaseRange cni.Object `json:"lease_range,omitempty"`
}

type route struct {
	Destination netip.Prefix `json:"destination"`
	Gateway     netip.Addr   `json:"gateway"`
	Metric      *int         `json:"metric"`
	Type        string       `json:"route_type"`
}

// config is the configuration of the type "cleat".
type config struct {
	Version        cni.Version    `json:"cniVersion"`
	Name           string         `json:"name"`
	Type           string         `json:"type"`
	Bridge         string         `json:"bridge"`
	Subnets        []netip.Prefix `json:"subnets"`
	Gateways       []netip.Addr   `json:"gateways,omitempty"`
	Routes         []cni.Route    `json:"routes"`
	MTU            int            `json:"mtu,omitempty"`
	Backend        string         `json:"backend,omitempty"`
	Internal       bool           `json:"internal,omitempty"`
	Isolate        bool           `json:"isolate,omitempty"`
	AllowedSources []string       `json:"allowedSources,omitzero"`
	IPMasqExempt   []string       `json:"ipMasqExempt,omitempty"`
	RuntimeConfig  runtimeConfig  `json:"runtimeConfig,omitzero"`
}

// defaultMetric is the route metric that netavark's own drivers use. A container on networks of both kinds then has
// routes of equal priority.
const defaultMetric = 100

func (n network) seed() [sha256.Size]byte { return sha256.Sum256([]byte(cmp.Or(n.ID, n.Name))) }

// ownBridge returns a bridge name that no other network has, not even a later network with the same name.
func (n network) ownBridge() string {
	seed := n.seed()
	return fmt.Sprintf("cleat%x", seed[:4])
}

// minimalConfig returns the smallest configuration for the network, which is all that DEL needs.
func (n network) minimalConfig() config {
	return config{Version: cni.Newest, Name: n.Name, Type: "cleat", Bridge: cmp.Or(n.Interface, n.ownBridge()),
		Subnets: []netip.Prefix{}}
}

// translate converts the network to a configuration of the type "cleat", and refuses options which that type cannot
// express. The plugin validates the values.
func (n network) translate() (config, error) {
	c := n.minimalConfig()
	c.Internal, c.Routes = n.Internal, []cni.Route{}
	if driver := cmp.Or(n.IPAMOptions["driver"], "host-local"); driver != "host-local" {
		return c, fmt.Errorf("--ipam-driver %.40q is not supported; leave it out", driver)
	} else if len(n.DNSServers) > 0 {
		return c, errors.New("--dns is not supported on a network, as this driver runs no name server; give it to podman run")
	}
	metric, noDefault := defaultMetric, false
	err := setOptions("-o", n.Options, map[string]func(string) error{
		"mtu":               number(&c.MTU),
		"metric":            number(&metric),
		"no_default_route":  flag(&noDefault),
		"isolate":           flag(&c.Isolate),
		"backend":           func(text string) error { c.Backend = text; return nil },
		"allowed_sources":   list(&c.AllowedSources),
		"masquerade_exempt": list(&c.IPMasqExempt),
	})
	for _, s := range n.Subnets {
		if c.Subnets = append(c.Subnets, s.Subnet); s.Gateway.IsValid() {
			c.Gateways = append(c.Gateways, s.Gateway)
		}
	}
	for _, family := range kernel.Families {
		if !noDefault && !n.Internal && len(kernel.OfFamily(c.Subnets, family)) > 0 {
			c.Routes = append(c.Routes, cni.Route{Dst: netip.PrefixFrom(family.Any(), 0), Priority: metric})
		}
	}
	for _, r := range n.Routes {
		if cmp.Or(r.Type, "unicast") != "unicast" {
			return c, fmt.Errorf("--route %s: the type %.40q is not supported; give a gateway", r.Destination, r.Type)
		} else if !slices.ContainsFunc(c.Subnets, func(p netip.Prefix) bool { return p.Contains(r.Gateway) }) {
			return c, fmt.Errorf("--route %s: its gateway %s is in none of the subnets %v", r.Destination, r.Gateway, c.Subnets)
		}
		c.Routes = append(c.Routes,
			cni.Route{Dst: r.Destination, Gateway: r.Gateway, Priority: *cmp.Or(r.Metric, new(defaultMetric))})
	}
	return c, err
}

func setOptions(flagName string, given map[string]string, setters map[string]func(string) error) error {
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if set, known := setters[name]; !known {
			return fmt.Errorf("%s %.40q is not supported; the options are %s", flagName, name,
				strings.Join(slices.Sorted(maps.Keys(setters)), ", "))
		} else if err := set(given[name]); err != nil {
			return fmt.Errorf("%s %s: %.40q is not %w", flagName, name, given[name], err)
		}
	}
	return nil
}

func number(into *int) func(string) error {
	return func(text string) (err error) {
		if *into, err = strconv.Atoi(text); err != nil || *into < 0 {
			return errors.New("a whole number")
		}
		return nil
	}
}

func flag(into *bool) func(string) error {
	return func(text string) (err error) {
		if *into, err = strconv.ParseBool(text); err != nil {
			return errors.New("true or false")
		}
		return nil
	}
}

// list parses addresses and subnets. It accepts spaces as well as commas between them, because commas already separate
// the options of podman run --network.
func list(into *[]string) func(string) error {
	return func(text string) error {
		if *into = strings.Fields(strings.ReplaceAll(text, ",", " ")); len(*into) == 0 {
			return errors.New("a list of addresses and subnets")
		}
		return nil
	}
}
