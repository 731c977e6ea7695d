package plugin

import (
	"cmp"
	"crypto/sha256"
	"fmt"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// native is the type "cleat": a whole network in one process and one firewall transaction.
type native struct {
	Subnets []string `json:"subnets"`
	Bridge  string   `json:"bridge"`
	MTU     int      `json:"mtu"`
	Backend string   `json:"backend"`
	DNS     spec.DNS `json:"dns"`

	link   bridge
	ports  portmap
	limits bandwidth
}

func nativeSource(c *call) attach.Source {
	var keys struct{ Bridge string }
	_ = c.decode(&keys) // A key of the wrong type is left out.
	store := storeIn("", c.key.Network)
	sum := sha256.Sum256([]byte(c.key.Network))
	store.Bridge = cmp.Or(keys.Bridge, fmt.Sprintf("cleat%x", sum[:4]))
	return attach.Source{Store: store}
}

func (n *native) prepare(c *call) error {
	if len(n.Subnets) == 0 {
		return invalid("subnets", `it is missing; list one for each address, such as ["10.89.0.0/24"]`)
	}
	var sets rangeSets
	for i, text := range n.Subnets {
		key := fmt.Sprintf("subnets[%d]", i)
		r, err := parseSubnet(key, text)
		sets.sets = append(sets.sets, nil)
		sets.extend(key, r, err)
	}
	store := nativeSource(c).Store
	request, err := sets.request(c, store)
	if err != nil {
		return err
	}
	n.link = bridge{
		Bridge: store.Bridge, MTU: n.MTU, DNS: n.DNS, IsDefaultGateway: true, IPMasq: true, HairpinMode: true,
		addresses: addresser{local: &hostLocal{request: request}},
	}
	n.ports.Backend = n.Backend
	err = cmp.Or(n.link.prepareLink(c), n.ports.prepareKeys(c), n.limits.prepareKeys(c))
	n.link.preference = n.ports.preference
	return err
}

func (n *native) add(c *call, a *attach.Attachment) (cni.Result, error) {
	driver, err := a.Driver(n.ports.preference)
	if err != nil {
		return cni.Result{}, err
	}
	result, veth, err := n.link.plan(c, a)
	if err != nil {
		return result, err
	}
	if err := link.ClaimSubnets(veth.Bridge); err != nil {
		return result, invalid("subnets", "%w", err)
	}
	ports := n.ports.plan(veth.Addresses)
	n.ports.warnOfUnserved(a, ports)
	if needsLocalnet(ports) {
		ports.Localnet = veth.Bridge.Name
	}
	return n.link.make(c, a, ledger.Parts{
		Veth:  veth,
		Limit: n.limits.plan(a, veth.Host, cmp.Or(n.MTU, 1500)),
		Firewall: &ledger.Firewall{
			Driver: driver, Masquerade: veth.Addresses, Ports: ports,
			Forward: &ledger.Forward{Addresses: veth.Addresses, AdminChain: model.AdminChain, Zone: defaultZone},
		},
	}, result)
}

func (n *native) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return cmp.Or(c.requireRecord(recorded), n.link.check(c, ns, recorded))
}

func (n *native) status(c *call, engine *attach.Engine) error { return n.link.status(c, engine) }
