package hostendpoint

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/selector"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

const (
	// The label by which calico-kube-controllers knows its own. With the same one, either can take over from the other.
	createdByKey, createdBy = "projectcalico.org/created-by", "calico-kube-controllers"
	nameSuffix              = "auto-hep"
	configurationName       = "default"
	longestName             = 253
)

// configuration is a KubeControllersConfiguration.
type configuration struct {
	Metadata kube.Meta
	Spec     struct {
		Controllers struct {
			Node struct{ HostEndpoint settings }
		}
	}
	Status struct {
		// EnvironmentVars are the last calico-kube-controllers' own, which outrank the spec.
		EnvironmentVars struct {
			AutoCreate string `json:"AUTO_HOST_ENDPOINTS"`
		}
	}
}

func (c configuration) Identity() kube.Meta { return c.Metadata }

func (c configuration) settings() settings {
	if forced := c.Status.EnvironmentVars.AutoCreate; forced != "" {
		return settings{AutoCreate: forced}
	}
	return c.Spec.Controllers.Node.HostEndpoint
}

// CheckConfiguration is the preflight's check of a KubeControllersConfiguration.
func CheckConfiguration(object json.RawMessage) (differences []string, _ error) {
	var c configuration
	if err := json.Unmarshal(object, &c); err != nil || c.Metadata.Name != configurationName {
		return nil, err
	}
	_, err := c.settings().wanted(nodeObject{}, nil)
	return nil, err
}

type settings struct {
	AutoCreate, CreateDefaultHostEndpoint string
	Templates                             []template
}

func (s settings) enabled() bool { return strings.EqualFold(s.AutoCreate, "Enabled") }

type template struct {
	GenerateName, InterfacePattern, NodeSelector string
	InterfaceCIDRs                               []string
	Labels, Annotations                          map[string]string
}

// nodeObject is a Kubernetes node.
type nodeObject struct {
	Metadata struct {
		kube.Meta
		Labels, Annotations map[string]string
	}
	Status struct {
		Addresses []struct{ Type, Address string }
	}
}

// labels adds those that only Calico's view of the node has.
func (n nodeObject) labels() map[string]string {
	all := map[string]string{}
	if json.Unmarshal([]byte(n.Metadata.Annotations[kube.CalicoPrefix+"labels"]), &all) != nil || all == nil {
		all = map[string]string{}
	}
	maps.Copy(all, n.Metadata.Labels)
	return all
}

// addresses returns the node's addresses, in the order that calico-kube-controllers insists on.
func (n nodeObject) addresses(links []listedLink) (all []netip.Addr) {
	add := func(text string) {
		var cidr calico.CIDR
		if text, _, _ = strings.Cut(text, "/"); cidr.UnmarshalText([]byte(text)) == nil && cidr.IsValid() {
			all = union(all, cidr.Addr())
		}
	}
	for _, key := range []string{"IPv4Address", "IPv6Address", "IPv4IPIPTunnelAddr", "IPv4VXLANTunnelAddr", "IPv6VXLANTunnelAddr",
		"IPv4WireguardInterfaceAddr", "IPv6WireguardInterfaceAddr"} {
		add(n.Metadata.Annotations[kube.CalicoPrefix+key])
	}
	for _, address := range n.Status.Addresses {
		if address.Type == "InternalIP" {
			add(address.Address)
		}
	}
	for _, link := range links {
		all = union(all, link.Addresses...)
	}
	return all
}

func union(list []netip.Addr, more ...netip.Addr) []netip.Addr {
	for _, addr := range more {
		if !slices.Contains(list, addr) {
			list = append(slices.Clip(list), addr)
		}
	}
	return list
}

// endpoint is an automatic HostEndpoint.
type endpoint struct {
	labels, annotations map[string]string
	link                string
	addresses           []netip.Addr
}

// wanted returns a node's automatic HostEndpoints by their names. links has the addresses of each of the host's links.
func (s settings) wanted(node nodeObject, links map[string][]netip.Addr) (map[string]endpoint, error) {
	all := map[string]endpoint{}
	if !s.enabled() {
		return all, nil
	}
	add := func(t template, link string, addresses []netip.Addr, name ...string) {
		labels := node.labels()
		maps.Copy(labels, t.Labels)
		labels[createdByKey] = createdBy
		all[nameOf(node.Metadata.Name, name...)] = endpoint{labels, t.Annotations, link, addresses}
	}
	listed := s.listLinks(node, links)
	addresses := node.addresses(listed)
	if cmp.Or(s.CreateDefaultHostEndpoint, "Enabled") == "Enabled" {
		add(template{}, "*", addresses)
	}
	for i, t := range s.Templates {
		nodes, pattern, within, err := t.parse(addresses)
		if err != nil {
			return nil, fmt.Errorf("template %d of the KubeControllersConfiguration: %w", i+1, err)
		} else if !nodes.Matches(node.labels()) {
			continue
		}
		if t.InterfacePattern == "" && len(within) > 0 {
			add(t, "", within, t.GenerateName)
		}
		for _, link := range listed {
			if t.InterfacePattern != "" && pattern.MatchString(link.Name) {
				add(t, link.Name, union(within, link.Addresses...), t.GenerateName, link.Name)
			}
		}
	}
	return all, nil
}

// parse also returns those of the node's addresses that are in the template's networks.
func (t template) parse(addresses []netip.Addr) (nodes selector.Selector, pattern *regexp.Regexp, within []netip.Addr, err error) {
	if nodes, err = selector.Parse(t.NodeSelector); err != nil {
		return nodes, nil, nil, fmt.Errorf("nodeSelector: %w", err)
	} else if pattern, err = regexp.Compile(t.InterfacePattern); err != nil {
		return nodes, nil, nil, fmt.Errorf("interfacePattern: %w", err)
	}
	networks := make([]netip.Prefix, len(t.InterfaceCIDRs))
	for i, text := range t.InterfaceCIDRs {
		if networks[i], err = netip.ParsePrefix(text); err != nil {
			return nodes, nil, nil, fmt.Errorf("interfaceCIDRs: %w", err)
		}
	}
	return nodes, pattern, slices.DeleteFunc(slices.Clone(addresses), func(addr netip.Addr) bool {
		return !slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(addr) })
	}), nil
}

// nameOf returns the name that calico-kube-controllers would give.
func nameOf(node string, parts ...string) string {
	parts = slices.DeleteFunc(slices.Concat([]string{node}, parts, []string{nameSuffix}), func(part string) bool { return part == "" })
	name := strings.Join(parts, "-")
	if len(name) <= longestName {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return strings.ToLower(strings.NewReplacer("-", "", "_", "").Replace(base64.RawURLEncoding.EncodeToString(sum[:]))) + "-" + nameSuffix
}
