package plugin

import (
	"cmp"
	"net/netip"

	spec "github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// routed is a veth with no bridge. The container has single addresses, and the host is its only neighbour.
type routed struct {
	addresses addresser
	mtu       int
	mac       string
	dns       spec.DNS
}

// The gateways take no address from the subnet. They are the ones that Calico's pods have, and tools look for.
var routedGateways = kernel.PerFamily[netip.Addr]{V4: netip.MustParseAddr("169.254.1.1"), V6: netip.MustParseAddr("fe80::ecee:eeff:feee:eeee")}

// plan gets the addresses, and describes the link that will have them.
func (r *routed) plan(c *call, a *attach.Attachment) (cni.Result, *ledger.Veth, error) {
	result, err := r.addresses.add(c, a)
	if err != nil {
		return result, nil, err
	}
	veth := &ledger.Veth{Host: link.NewVeth(a.Tag()), Routed: new(ledger.Routed), MTU: r.mtu, MAC: cmp.Or(r.mac, link.RandomMAC().String())}
	for i, ip := range result.IPs {
		result.IPs[i] = cni.IP{Interface: new(1), Address: kernel.Alone(ip.Address.Addr())}
		veth.Addresses = append(veth.Addresses, result.IPs[i].Address)
	}
	for _, family := range kernel.Families {
		if len(kernel.OfFamily(veth.Addresses, family)) == 0 {
			continue
		}
		gateway := *routedGateways.Of(family)
		if veth.Routed.Gateways = append(veth.Routed.Gateways, gateway); family == kernel.IPv4 {
			veth.Routes = append(veth.Routes, cni.Route{Dst: kernel.Alone(gateway), Scope: new(unix.RT_SCOPE_LINK)})
		}
		result.Routes = append(result.Routes, cni.Route{Dst: netip.PrefixFrom(family.Any(), 0), Gateway: gateway})
	}
	veth.Routes = append(veth.Routes, result.Routes...)
	if !r.dns.IsEmpty() {
		result.DNS = r.dns
	}
	return result, veth, validateMTUFor("mtu", r.mtu, veth.Addresses)
}

// make makes the parts, and adds their links to the result.
func (r *routed) make(c *call, a *attach.Attachment, parts ledger.Parts, result cni.Result) (cni.Result, error) {
	result.Interfaces = []cni.Interface{
		{Name: parts.Veth.Host.Name, MAC: parts.Veth.Host.MAC},
		{Name: c.key.IfName, MAC: parts.Veth.MAC, Sandbox: c.netns},
	}
	return withIFB(result, parts.Limit), a.Make(parts)
}

func (r *routed) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return cmp.Or(c.checkInterface(ns, true), r.addresses.check(c, ns, recorded))
}

func (r *routed) status(c *call, engine *attach.Engine) error { return r.addresses.status(c, engine) }
