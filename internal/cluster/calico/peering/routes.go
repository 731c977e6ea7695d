package peering

import (
	"cmp"
	"maps"
	"net/netip"
	"path"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Route is one that the node originates.
type Route struct {
	Prefix netip.Prefix
	// Source is Own or Kernel.
	Source Source
}

// Compare orders a route by its prefix.
func (r Route) Compare(prefix netip.Prefix) int { return r.Prefix.Compare(prefix) }

// Service is what decides whether a node advertises a Service's addresses.
type Service struct {
	ClusterIPs, ExternalIPs, LoadBalancerIPs []netip.Addr
	// TrafficPolicy is its externalTrafficPolicy, which may be empty.
	TrafficPolicy string
	// Ready says that it has a ready endpoint, and ReadyHere that one is on the node of the plan.
	Ready, ReadyHere bool
}

// excludeLabel keeps a node from advertising Services. Calico honours only the value "true", and not kubeadm's empty one.
const excludeLabel = "node.kubernetes.io/exclude-from-external-load-balancers"

func prefixesOf(ranges ...[]ServiceRange) (prefixes []netip.Prefix) {
	for _, one := range slices.Concat(ranges...) {
		if one.CIDR.IsValid() {
			prefixes = append(prefixes, one.CIDR.Prefix)
		}
	}
	return prefixes
}

func (c Configuration) serviceRanges() []netip.Prefix {
	return prefixesOf(c.ServiceClusterIPs, c.ServiceExternalIPs, c.ServiceLoadBalancerIPs)
}

func (c Configuration) aggregates() bool { return c.ServiceLoadBalancerAggregation != "Disabled" }

// AdvertisesServices reports whether a plan depends on the cluster's Services.
func (o Objects) AdvertisesServices() bool {
	for _, one := range o.Configurations {
		if one.Meta.Name == globalName {
			return len(one.Spec.serviceRanges()) > 0
		}
	}
	return false
}

// ReadsHost reports whether a plan may depend on the node's routing table.
func (o Objects) ReadsHost() bool {
	for _, one := range o.Filters {
		exports := slices.Concat(one.Spec.ExportV4, one.Spec.ExportV6)
		if slices.ContainsFunc(exports, func(r Rule) bool { return r.Action == Accept }) ||
			slices.ContainsFunc(slices.Concat(exports, one.Spec.ImportV4, one.Spec.ImportV6), func(r Rule) bool { return r.Interface != "" }) {
			return true
		}
	}
	return false
}

func (p *planner) planRoutes(peerings []peering) {
	sources := map[netip.Prefix]Source{}
	for _, prefix := range p.acceptedHostRoutes(peerings) {
		sources[prefix] = Kernel
	}
	for _, pod := range p.Pods {
		if p.plan.Kernel.NeedsRoute(pod) {
			sources[pod] = Own
		}
	}
	for _, prefix := range slices.Concat(p.plan.Kernel.Own, p.serviceAggregates(), p.serviceAddresses()) {
		sources[prefix] = Own
	}
	for _, prefix := range slices.SortedFunc(maps.Keys(sources), netip.Prefix.Compare) {
		p.plan.Routes = append(p.plan.Routes, Route{prefix, sources[prefix]})
	}
	p.plan.LocalPref.V4 = localPref(cmp.Or(p.global.IPv4NormalRoutePriority, defaultPriority))
	p.plan.LocalPref.V6 = localPref(cmp.Or(p.global.IPv6NormalRoutePriority, defaultPriority))
}

// serviceAggregates returns the ranges that this node advertises whole. An external range of one address is left to its Service.
func (p *planner) serviceAggregates() []netip.Prefix {
	if p.self.Labels[excludeLabel] == "true" {
		return nil
	}
	external := prefixesOf(p.global.ServiceExternalIPs)
	if p.global.aggregates() {
		external = append(external, prefixesOf(p.global.ServiceLoadBalancerIPs)...)
	}
	return append(prefixesOf(p.global.ServiceClusterIPs), slices.DeleteFunc(external, netip.Prefix.IsSingleIP)...)
}

// serviceAddresses returns those that this node advertises one by one.
func (p *planner) serviceAddresses() (all []netip.Prefix) {
	if p.self.Labels[excludeLabel] == "true" {
		return nil
	}
	external, balanced := prefixesOf(p.global.ServiceExternalIPs), prefixesOf(p.global.ServiceLoadBalancerIPs)
	var cluster []netip.Prefix
	if len(p.global.ServiceClusterIPs) > 0 {
		// Calico then advertises every cluster IP, even one outside those ranges.
		cluster = []netip.Prefix{netip.PrefixFrom(kernel.IPv4.Any(), 0), netip.PrefixFrom(kernel.IPv6.Any(), 0)}
	}
	for _, service := range p.Services {
		var allowed []netip.Prefix
		named := false
		add := func(addresses []netip.Addr, ranges []netip.Prefix) {
			for _, addr := range addresses {
				if single := kernel.SingleIP(addr); kernel.Covers(ranges, single) {
					allowed, named = append(allowed, single), named || slices.Contains(ranges, single)
				}
			}
		}
		add(service.ClusterIPs, cluster)
		add(service.ExternalIPs, external)
		add(service.LoadBalancerIPs, balanced)
		wanted := service.ReadyHere
		if service.TrafficPolicy != "Local" {
			wanted = named && service.TrafficPolicy == "Cluster" || service.Ready && !p.global.aggregates()
		}
		if wanted && len(service.ClusterIPs) > 0 {
			all = append(all, allowed...)
		}
	}
	return all
}

// acceptedHostRoutes returns the routes of the host's own that an export rule may accept. Under Calico, BIRD reads the whole
// routing table, and a filter can advertise any of it.
func (p *planner) acceptedHostRoutes(peerings []peering) (all []netip.Prefix) {
	var rules []Rule
	seen := map[string]bool{}
	for _, one := range peerings {
		for _, name := range one.spec.Filters {
			if filter, found := named(p.Filters, name); found && !seen[name] {
				rules = slices.Concat(rules, filter.Spec.ExportV4, filter.Spec.ExportV6)
			}
			seen[name] = true
		}
	}
	ignored := append([]string{"cali*", "kube-ipvs*"}, p.global.IgnoredInterfaces...)
	for _, route := range p.Host.Routes {
		if route.Connected && slices.ContainsFunc(ignored, func(pattern string) bool { return matchesLink(pattern, route.Link) }) {
			continue
		} else if slices.ContainsFunc(rules, func(r Rule) bool { return r.Action == Accept && r.mayMatch(route) }) {
			all = append(all, route.Prefix)
		}
	}
	return all
}

// matchesLink matches a link's name against a pattern with * and ?. A route with no link matches none.
func matchesLink(pattern, link string) bool {
	matched, _ := path.Match(pattern, link)
	return matched && link != ""
}
