package plugin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/ledger"
)

// calicoIPAM takes addresses from Calico's pools. On a node of any other network it leases from the node's subnets, as
// host-local does.
type calicoIPAM struct {
	calicoKeys
	IPAM struct {
		Type       string   `json:"type"`
		AssignIPv4 string   `json:"assign_ipv4"`
		AssignIPv6 string   `json:"assign_ipv6"`
		IPv4Pools  []string `json:"ipv4_pools"`
		IPv6Pools  []string `json:"ipv6_pools"`
	} `json:"ipam"`

	// addresses is a calicoPools or a hostLocal.
	addresses plugin
}

func calicoIPAMSource(c *call) attach.Source {
	store := storeIn("", c.key.Network)
	store.Routed = true
	return attach.Source{Store: store, Calico: onCalicoNode()}
}

func (p *calicoIPAM) prepare(c *call) error {
	if err := p.validate(); err != nil {
		return err
	}
	node, err := clusterNode()
	if err != nil {
		return err
	}
	request := agentapi.AssignRequest{Pools: kernel.PerFamily[[]string]{V4: p.IPAM.IPv4Pools, V6: p.IPAM.IPv6Pools}}
	for _, family := range kernel.Families {
		assign := kernel.Pick(family, cmp.Or(p.IPAM.AssignIPv4, "true"), cmp.Or(p.IPAM.AssignIPv6, "false"))
		switch strings.ToLower(assign) {
		case "true":
			request.Families = append(request.Families, family)
		case "false":
		default:
			return invalid("ipam.assign_"+strings.ToLower(family.String()), `%.40q is not "true" or "false"`, assign)
		}
	}
	if len(request.Families) == 0 {
		return invalid("ipam.assign_ipv4", `it is "false", and assign_ipv6 is not "true"; turn one on`)
	} else if node.Calico == nil {
		return p.prepareLeases(c, node, request)
	}
	p.addresses = &calicoPools{request}
	return p.addresses.prepare(c)
}

func (p *calicoIPAM) prepareLeases(c *call, node *ledger.Node, wanted agentapi.AssignRequest) error {
	var subnets []netip.Prefix
	for _, family := range wanted.Families {
		name, own := strings.ToLower(family.String()), kernel.OfFamily(node.Subnets, family)
		if len(own) == 0 {
			return invalid("ipam.assign_"+name, `this node has no %s subnet; set it to "false", or give the cluster that family`, family)
		} else if err := requirePools("ipam."+name+"_pools", *wanted.Pools.Of(family), own); err != nil {
			return err
		}
		subnets = append(subnets, own...)
	}
	request, err := subnetRequest(c, calicoIPAMSource(c).Store, "the node's subnets", texts(subnets))
	p.addresses = &hostLocal{request: request}
	return err
}

// requirePools accepts a choice of Calico's pools only if one of them covers the node's subnet.
func requirePools(key string, pools []string, subnets []netip.Prefix) error {
	if len(pools) == 0 || slices.ContainsFunc(pools, func(text string) bool {
		pool, _ := netip.ParsePrefix(text)
		return kernel.Covers([]netip.Prefix{pool}, subnets[0])
	}) {
		return nil
	}
	return cni.UnsupportedField.Errorf("%s (set to %.80q) is not supported: addresses come from the node's subnet, %s, not from Calico's pools; remove it, or %s",
		key, pools, subnets[0], keepCalico)
}

func (p *calicoIPAM) add(c *call, a *attach.Attachment) (cni.Result, error) {
	result, err := p.addresses.add(c, a)
	for i, ip := range result.IPs {
		result.IPs[i] = cni.IP{Address: kernel.SingleIP(ip.Address.Addr())}
	}
	return result, err
}

func (p *calicoIPAM) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return p.addresses.check(c, ns, recorded)
}

func (p *calicoIPAM) status(c *call, engine *attach.Engine) error {
	return p.addresses.status(c, engine)
}

// forIPAM returns the call with all that the pod and the node add to the IPAM's keys.
func (k *calico) forIPAM(c *call) (*call, error) {
	var keys cni.Object
	_ = c.decode(&keys) // It has been decoded before.
	ipam := keys.Child("ipam")
	wishes, wishesErr := calicoAnnotations(k.found.Annotations).wishes()
	unreserved, unreservedErr := calicoAnnotations(k.found.Annotations).addresses("ipAddrsNoIpam")
	if err := cmp.Or(wishesErr, unreservedErr,
		usePodCIDRs(ipam, func() ([]netip.Prefix, error) { return k.podCIDRs(c) })); err != nil {
		return nil, err
	}
	if len(unreserved) > 0 {
		if len(wishes.required) > 0 || !k.FeatureControl.IPAddrsNoIPAM {
			return nil, invalid("annotation "+calicoPrefix+"ipAddrsNoIpam",
				"it needs feature_control.ip_addrs_no_ipam, and cannot go with ipAddrs")
		}
		fixed := new(static)
		for _, address := range unreserved {
			fixed.result.IPs = append(fixed.result.IPs, cni.IP{Address: address})
		}
		k.addresses = addressSource{own: fixed, call: c}
		return c, nil
	}
	for _, family := range kernel.Families {
		name := strings.ToLower(family.String())
		if wishes.families != nil {
			ipam.Set("assign_"+name, fmt.Sprint(slices.Contains(wishes.families, family)))
		}
		if pools := *wishes.pools.Of(family); len(pools) > 0 {
			ipam.Set(name+"_pools", pools)
		}
	}
	if len(ipam) > 0 {
		keys.Set("ipam", ipam)
	}
	inner := c.with(cni.JSON(keys))
	inner.required = append(inner.required, wishes.required...)
	return inner, nil
}

// usePodCIDRs replaces the words usePodCidr and usePodCidrIPv6 in host-local's keys with the node's subnets.
func usePodCIDRs(ipam cni.Object, podCIDRs func() ([]netip.Prefix, error)) (err error) {
	replace := func(keys cni.Object) {
		var subnet string
		_ = json.Unmarshal(keys.Get("subnet"), &subnet) // host-local refuses any other type.
		family, stands := map[string]kernel.Family{"usepodcidr": kernel.IPv4, "usepodcidripv6": kernel.IPv6}[strings.ToLower(subnet)]
		if !stands || err != nil {
			return
		}
		var subnets []netip.Prefix
		if subnets, err = podCIDRs(); len(kernel.OfFamily(subnets, family)) == 0 {
			err = cmp.Or(err, invalid("ipam.subnet", "%s: this node has no %s podCIDR", subnet, family))
			return
		}
		keys.Set("subnet", kernel.OfFamily(subnets, family)[0])
	}
	replace(ipam)
	if ranges := [][]cni.Object(nil); json.Unmarshal(ipam.Get("ranges"), &ranges) == nil {
		for _, keys := range slices.Concat(ranges...) {
			replace(keys)
		}
		ipam.Set("ranges", ranges)
	}
	return err
}

// calicoSource does not ask for the node's subnets, since a third party's host-local frees addresses by their owner,
// in any valid range.
func calicoSource(c *call) attach.Source {
	var keys cni.Object
	_ = c.decode(&keys) // It has been decoded before.
	ipam := keys.Child("ipam")
	_ = usePodCIDRs(ipam, func() ([]netip.Prefix, error) {
		return []netip.Prefix{netip.PrefixFrom(kernel.IPv4.Any(), 0), netip.PrefixFrom(kernel.IPv6.Any(), 0)}, nil
	})
	keys.Set("ipam", ipam)
	return ipamSource(c.with(cni.JSON(keys)))
}

func (k *calico) podCIDRs(c *call) ([]netip.Prefix, error) {
	if node, err := clusterNode(); err == nil && node.Calico == nil {
		return node.Subnets, nil
	}
	host, _ := os.Hostname()
	return agentapi.Query[[]netip.Prefix](k.cluster(c), agentapi.GetPodCIDRs,
		cmp.Or(k.Kubernetes.NodeName, k.Nodename, strings.ToLower(host)), agentapi.Timeout)
}
