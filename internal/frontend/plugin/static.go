package plugin

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
)

// static returns the addresses that it is given, and keeps nothing.
type static struct {
	IPAM struct {
		Type string `json:"type"`
		staticKeys
	} `json:"ipam"`

	result cni.Result
}

// staticKeys are the keys that static and whereabouts share.
type staticKeys struct {
	Addresses []struct {
		Address string `json:"address"`
		Gateway string `json:"gateway"`
	} `json:"addresses"`
	Routes []routeKeys `json:"routes"`
	DNS    spec.DNS    `json:"dns"`
}

func (k staticKeys) parse() (result cni.Result, err error) {
	for i, keys := range k.Addresses {
		at := fmt.Sprintf("ipam.addresses[%d].", i)
		address, addressErr := parsePrefix(at+"address", keys.Address)
		gateway, gatewayErr := parseAddr(at+"gateway", keys.Gateway)
		if err := cmp.Or(addressErr, gatewayErr); err != nil {
			return result, err
		} else if gateway.IsValid() && gateway.Is4() != address.Addr().Is4() {
			return result, invalid(at+"gateway", "%s is not of the same family as %s", gateway, address)
		}
		result.IPs = append(result.IPs, cni.IP{Address: address, Gateway: gateway})
	}
	result.DNS = k.DNS
	result.Routes, err = parseRoutes(k.Routes)
	return result, err
}

func parseIPs(key string, texts []string) (ips []cni.IP, _ error) {
	for _, text := range texts {
		address, err := parsePrefix(key, strings.TrimSpace(text))
		if err != nil {
			return nil, invalid(key, "%.80q is not an address with a prefix length, such as 10.1.0.5/24", text)
		}
		ips = append(ips, cni.IP{Address: address})
	}
	return ips, nil
}

func (s *static) prepare(c *call) (err error) {
	if s.result, err = s.IPAM.parse(); err != nil {
		return err
	}
	// The last of these that is given replaces all else.
	key, named := "runtimeConfig.ips", c.RuntimeConfig.IPs
	if len(named) == 0 {
		key, named = "args.cni.ips", c.Args.CNI.IPs
	}
	if len(named) > 0 {
		s.result.IPs, err = parseIPs(key, named)
	} else {
		err = s.appendArgs(c)
	}
	switch err = cmp.Or(err, c.refuseUnknownArgs()); {
	case err != nil:
		return err
	case c.version.Before("0.3.0") &&
		(len(s.result.IPs) > 2 || len(s.result.IPs) == 2 && s.result.IPs[0].Address.Addr().Is4() == s.result.IPs[1].Address.Addr().Is4()):
		return cni.IncompatibleVersion.Errorf("cniVersion %s allows one address of each family; use 0.3.0 or later", c.version)
	}
	return nil
}

func (s *static) appendArgs(c *call) error {
	ips, err := parseIPs("CNI_ARGS IP", commaList(c.arg("IP")))
	err = cmp.Or(err, assignGateways(ips, c.arg("GATEWAY")))
	s.result.IPs = append(s.result.IPs, ips...)
	return err
}

// assignGateways gives each gateway of CNI_ARGS to the addresses whose subnet has it.
func assignGateways(ips []cni.IP, gateways string) (err error) {
	for _, text := range commaList(gateways) {
		gateway, gatewayErr := parseAddr("CNI_ARGS GATEWAY", text)
		err = cmp.Or(err, gatewayErr)
		for i := range ips {
			if ips[i].Address.Contains(gateway) {
				ips[i].Gateway = gateway
			}
		}
	}
	return err
}

func (s *static) add(*call, *attach.Attachment) (cni.Result, error) { return s.result, nil }

func (s *static) check(c *call, _ *kernel.Namespace, _ bool) error {
	if err := c.needPrev(); err != nil {
		return err
	}
	for _, ip := range s.result.IPs {
		if !slices.ContainsFunc(c.prev.IPs, func(got cni.IP) bool {
			return got.Address == ip.Address && (!ip.Gateway.IsValid() || got.Gateway == ip.Gateway)
		}) {
			return fmt.Errorf("prevResult lacks the address %s, or has another gateway for it", ip.Address)
		}
	}
	return nil
}

func (*static) status(*call, *attach.Engine) error { return nil }
