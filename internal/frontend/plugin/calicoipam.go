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
)

// calicoIPAM leases from the node's subnets, as host-local does.
type calicoIPAM struct {
	calicoKeys
	IPAM struct {
		Type       string   `json:"type"`
		AssignIPv4 string   `json:"assign_ipv4"`
		AssignIPv6 string   `json:"assign_ipv6"`
		IPv4Pools  []string `json:"ipv4_pools"`
		IPv6Pools  []string `json:"ipv6_pools"`
	} `json:"ipam"`

	leases hostLocal
}

func calicoIPAMSource(c *call) attach.Source {
	store := storeIn("", c.key.Network)
	store.Routed = true
	return attach.Source{Store: store}
}

func (p *calicoIPAM) prepare(c *call) error {
	if err := p.validate(); err != nil {
		return err
	}
	node, err := clusterNode()
	if err != nil {
		return err
	}
	var subnets []netip.Prefix
	for _, family := range kernel.Families {
		name := strings.ToLower(family.String())
		assign := strings.ToLower(kernel.Pick(family, cmp.Or(p.IPAM.AssignIPv4, "true"), cmp.Or(p.IPAM.AssignIPv6, "false")))
		own := kernel.OfFamily(node.Subnets, family)
		switch {
		case assign != "true" && assign != "false":
			return invalid("ipam.assign_"+name, `%.40q is not "true" or "false"`, assign)
		case assign == "false":
			continue
		case len(own) == 0:
			return invalid("ipam.assign_"+name, `this node has no %s subnet; set it to "false", or give the cluster that family`, family)
		}
		if err := requirePools("ipam."+name+"_pools", kernel.Pick(family, p.IPAM.IPv4Pools, p.IPAM.IPv6Pools), own); err != nil {
			return err
		}
		subnets = append(subnets, own...)
	}
	if len(subnets) == 0 {
		return invalid("ipam.assign_ipv4", `it is "false", and assign_ipv6 is not "true"; turn one on`)
	}
	p.leases.request, err = subnetRequest(c, calicoIPAMSource(c).Store, "the node's subnets", texts(subnets))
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
	result, err := p.leases.add(c, a)
	for i, ip := range result.IPs {
		result.IPs[i] = cni.IP{Address: kernel.SingleIP(ip.Address.Addr())}
	}
	return result, err
}

func (p *calicoIPAM) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return p.leases.check(c, ns, recorded)
}

func (p *calicoIPAM) status(c *call, engine *attach.Engine) error { return p.leases.status(c, engine) }

// annotated decodes one of the pod's annotations that holds a list.
func (k *calico) annotated(name string) (values []string, _ error) {
	if text := k.found.Annotations[calicoPrefix+name]; text != "" && json.Unmarshal([]byte(text), &values) != nil {
		return nil, invalid("annotation "+calicoPrefix+name, `%.80q is not a JSON list of strings, such as ["10.0.0.5"]`, text)
	}
	return values, nil
}

func (k *calico) annotatedAddresses(name string) (addresses []netip.Prefix, _ error) {
	values, err := k.annotated(name)
	for _, text := range values {
		addr, addrErr := parseAddr("annotation "+calicoPrefix+name, cmp.Or(text, " "))
		if addrErr == nil && len(kernel.OfFamily(addresses, kernel.FamilyOf(addr))) > 0 {
			addrErr = invalid("annotation "+calicoPrefix+name, "it has two %s addresses; keep one", kernel.FamilyOf(addr))
		}
		addresses, err = append(addresses, kernel.SingleIP(addr)), cmp.Or(err, addrErr)
	}
	return addresses, err
}

// forIPAM returns the call with all that the pod and the node add to the IPAM's keys.
func (k *calico) forIPAM(c *call) (*call, error) {
	for _, name := range []string{"floatingIPs", "allowedSourcePrefixes"} {
		if values, err := k.annotated(name); err != nil || len(values) > 0 {
			return nil, cmp.Or(err, cni.UnsupportedField.Errorf("annotation %s%s is not supported; remove it, or %s",
				calicoPrefix, name, keepCalico))
		}
	}
	var keys cni.Object
	_ = c.decode(&keys) // It has been decoded before.
	ipam := keys.Child("ipam")
	reserved, reservedErr := k.annotatedAddresses("ipAddrs")
	unreserved, unreservedErr := k.annotatedAddresses("ipAddrsNoIpam")
	families, familiesErr := k.annotated("ipFamilies")
	if err := cmp.Or(reservedErr, unreservedErr, familiesErr,
		usePodCIDRs(ipam, func() ([]netip.Prefix, error) { return k.podCIDRs(c) })); err != nil {
		return nil, err
	}
	if len(unreserved) > 0 {
		if len(reserved) > 0 || !k.FeatureControl.IPAddrsNoIPAM {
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
		if len(reserved)+len(families) > 0 {
			asked := slices.ContainsFunc(families, func(text string) bool { return strings.EqualFold(text, name) })
			ipam.Set("assign_"+name, fmt.Sprint(asked || len(kernel.OfFamily(reserved, family)) > 0))
		}
		if pools, err := k.annotated(name + "pools"); err != nil {
			return nil, err
		} else if len(pools) > 0 {
			ipam.Set(name+"_pools", pools)
		}
	}
	if len(ipam) > 0 {
		keys.Set("ipam", ipam)
	}
	inner := c.with(cni.JSON(keys))
	for _, address := range reserved {
		inner.required = append(inner.required, setting{"annotation " + calicoPrefix + "ipAddrs", address.Addr().String()})
	}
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
	if node, err := clusterNode(); err == nil {
		return node.Subnets, nil
	}
	host, _ := os.Hostname()
	return agentapi.Query[[]netip.Prefix](k.cluster(c), agentapi.GetPodCIDRs,
		cmp.Or(k.Kubernetes.NodeName, k.Nodename, strings.ToLower(host)), agentapi.Timeout)
}
