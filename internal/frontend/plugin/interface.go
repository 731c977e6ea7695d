package plugin

import (
	"cmp"
	"net/netip"

	spec "github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/ipam"
)

// requestedMAC returns the address that the runtime asks for the container's interface, if any.
func (c *call) requestedMAC() (string, error) {
	return parseMAC(setting{"CNI_ARGS MAC", c.arg("MAC")}, setting{"args.cni.mac", c.Args.CNI.MAC},
		setting{"runtimeConfig.mac", c.RuntimeConfig.MAC})
}

// onInterface gives a result's addresses to one of its interfaces, and returns them.
func onInterface(result *cni.Result, index int) (addresses []netip.Prefix) {
	for i, ip := range result.IPs {
		result.IPs[i].Interface, addresses = &index, append(addresses, ip.Address)
	}
	return addresses
}

// withGateways returns a result's routes as the container gets them.
func withGateways(result cni.Result) (routes []cni.Route) {
	for _, route := range result.Routes {
		// IPv6 has no scopes.
		if route.Scope == nil || *route.Scope < unix.RT_SCOPE_LINK || route.Dst.Addr().Is6() {
			route.Gateway = cmp.Or(route.Gateway, firstGateway(result.IPs, route.Dst))
		}
		routes = append(routes, route)
	}
	return routes
}

// usualGateway returns the gateway for an address that IPAM gave none: its subnet's first, or the other half of a /31 or a /127.
func usualGateway(address netip.Prefix) netip.Addr {
	first := address.Masked().Addr().Next()
	if ipam.IsPointToPoint(address) && first == address.Addr() {
		return first.Prev()
	}
	return first
}

func firstGateway(ips []cni.IP, dst netip.Prefix) netip.Addr {
	for _, ip := range ips {
		if ip.Gateway.IsValid() && ip.Gateway.Is4() == dst.Addr().Is4() {
			return ip.Gateway
		}
	}
	return netip.Addr{}
}

// withDNS lets the plugin's own key replace IPAM's. An empty list does so too.
func withDNS(result cni.Result, dns spec.DNS) cni.Result {
	if dns.Nameservers != nil || dns.Search != nil || dns.Options != nil || dns.Domain != "" {
		result.DNS = dns
	}
	if result.DNS.IsEmpty() {
		result.DNS = spec.DNS{} // Only this is left out of the result.
	}
	return result
}
