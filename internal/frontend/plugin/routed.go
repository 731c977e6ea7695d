package plugin

import (
	"cmp"
	"net/netip"
	"slices"

	spec "github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// routed is a veth with no bridge, for the native type, calico and ptp. The host is the container's only neighbour.
type routed struct {
	addresses addressSource
	mtu       int
	mac       string
	dns       spec.DNS
	// inSubnet keeps IPAM's prefix lengths and gateways. Without it the container has single addresses and routedGateways.
	inSubnet bool
	// alwaysDefault adds default routes even where IPAM names routes.
	alwaysDefault bool
}

// routedGateways take no address from the subnet. Calico's pods have the same, and tools look for them.
var routedGateways = kernel.PerFamily[netip.Addr]{
	V4: netip.MustParseAddr("169.254.1.1"), V6: netip.MustParseAddr("fe80::ecee:eeff:feee:eeee"),
}

// plan gets the addresses, and describes the link that will have them.
func (r *routed) plan(c *call, a *attach.Attachment) (cni.Result, *ledger.Veth, error) {
	a.Primary = a.Primary || !r.inSubnet
	result, err := r.addresses.add(c, a)
	if err != nil {
		return result, nil, err
	}
	veth := &ledger.Veth{
		Host: link.NewVeth(a.Tag()), Routed: new(ledger.Routed), MTU: r.mtu,
		Inside: ledger.Inside{MAC: cmp.Or(r.mac, link.RandomMAC().String())},
	}
	if !r.inSubnet {
		result = r.asHostRoutes(result)
	}
	for _, ip := range result.IPs {
		if !ip.Gateway.IsValid() {
			return result, nil, invalid("ipam", "%s has no gateway, which the host's end must have; set one", ip.Address)
		}
		if !slices.Contains(veth.Routed.Gateways, ip.Gateway) {
			veth.Routed.Gateways = append(veth.Routed.Gateways, ip.Gateway)
			if ip.Gateway != routedGateways.V6 {
				veth.Routes = append(veth.Routes, cni.Route{Dst: kernel.SingleIP(ip.Gateway), Scope: new(unix.RT_SCOPE_LINK)})
			}
		}
		if !ip.Address.IsSingleIP() {
			veth.Routes = append(veth.Routes, cni.Route{Dst: ip.Address.Masked(), Gateway: ip.Gateway})
		}
	}
	veth.Addresses, veth.Routes = onInterface(&result, 1), append(veth.Routes, withGateways(result)...)
	if !r.inSubnet {
		for i := range result.IPs {
			result.IPs[i].Gateway = netip.Addr{}
		}
	}
	return withDNS(result, r.dns), veth, validateMTUFor("mtu", r.mtu, veth.Addresses)
}

// asHostRoutes turns IPAM's result into single addresses. Its routes, or else default routes, go through
// routedGateways.
func (r *routed) asHostRoutes(given cni.Result) cni.Result {
	result := cni.Result{DNS: given.DNS}
	for _, ip := range given.IPs {
		result.IPs = append(result.IPs, cni.IP{
			Address: kernel.SingleIP(ip.Address.Addr()), Gateway: *routedGateways.Of(kernel.FamilyOf(ip.Address.Addr())),
		})
	}
	routes := given.Routes
	if len(routes) == 0 || r.alwaysDefault {
		routes = append(slices.Clone(routes), cni.Route{Dst: netip.PrefixFrom(kernel.IPv4.Any(), 0)},
			cni.Route{Dst: netip.PrefixFrom(kernel.IPv6.Any(), 0)})
	}
	for _, route := range routes {
		route.Gateway = firstGateway(result.IPs, route.Dst)
		if route.Gateway.IsValid() && !slices.ContainsFunc(result.Routes, func(other cni.Route) bool { return other.Dst == route.Dst }) {
			result.Routes = append(result.Routes, route)
		}
	}
	return result
}

// make makes the parts, and adds their links to the result.
func (r *routed) make(c *call, a *attach.Attachment, parts ledger.Parts, result cni.Result) (cni.Result, error) {
	result.Interfaces = []cni.Interface{
		{Name: parts.Veth.Host.Name, MAC: parts.Veth.HostMAC()},
		{Name: c.key.IfName, MAC: parts.Veth.MAC, Sandbox: c.netns},
	}
	return withIFB(result, parts.Limit), a.Make(parts)
}

func (r *routed) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return cmp.Or(c.checkInterface(ns, "veth", true), r.addresses.check(c, ns, recorded))
}

func (r *routed) status(c *call, engine *attach.Engine) error {
	if err := r.addresses.status(c, engine); err != nil || r.inSubnet {
		return err
	}
	return engine.PolicyAvailable()
}

func (r *routed) source() *addressSource { return &r.addresses }
