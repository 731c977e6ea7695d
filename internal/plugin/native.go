package plugin

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// native is the type "cleat": a whole network in one process and one firewall
// transaction. With subnets it is one host's bridge, and without, the node's part of a cluster.
type native struct {
	Subnets []string `json:"subnets"`
	Bridge  string   `json:"bridge"`
	MTU     int      `json:"mtu"`
	Backend string   `json:"backend"`
	DNS     spec.DNS `json:"dns"`

	link      linker
	addresses addresser
	ports     portmap
	limits    bandwidth
}

// linker is a way to join a container to the host.
type linker interface {
	plan(*call, *attach.Attachment) (cni.Result, *ledger.Veth, error)
	make(*call, *attach.Attachment, ledger.Parts, cni.Result) (cni.Result, error)
	check(c *call, ns *kernel.Namespace, recorded bool) error
	status(*call, *attach.Engine) error
}

func nativeSource(c *call) attach.Source {
	var keys struct {
		Bridge  string
		Subnets json.RawMessage
	}
	_ = c.decode(&keys) // A key of the wrong type is left out.
	store := storeIn("", c.key.Network)
	if store.Routed = keys.Subnets == nil || string(keys.Subnets) == "null"; !store.Routed {
		sum := sha256.Sum256([]byte(c.key.Network))
		store.Bridge = cmp.Or(keys.Bridge, fmt.Sprintf("cleat%x", sum[:4]))
	}
	return attach.Source{Store: store}
}

func (n *native) prepare(c *call) error {
	n.ports.Backend = n.Backend
	if err := cmp.Or(n.ports.prepareKeys(c), n.limits.prepareKeys(c)); err != nil {
		return err
	}
	if n.Subnets == nil {
		return n.prepareRouted(c)
	} else if len(n.Subnets) == 0 {
		return invalid("subnets", `it is empty; list one for each address, such as ["10.89.0.0/24"]`)
	}
	store := nativeSource(c).Store
	request, err := subnetRequest(c, store, "subnets", n.Subnets)
	if err != nil {
		return err
	}
	n.addresses = addresser{own: &hostLocal{request: request}, call: c}
	onBridge := &bridge{
		Bridge: store.Bridge, MTU: n.MTU, DNS: n.DNS, IsDefaultGateway: true, IPMasq: true, HairpinMode: true,
		addresses: n.addresses, preference: n.ports.preference,
	}
	n.link = onBridge
	return onBridge.prepareLink(c)
}

func (n *native) prepareRouted(c *call) error {
	if n.Bridge != "" {
		return invalid("subnets", `it is missing, and bridge needs it; list one for each address, such as ["10.89.0.0/24"]`)
	}
	mac, err := c.requestedMAC()
	if err := cmp.Or(err, validateMTU("mtu", n.MTU)); err != nil {
		return err
	}
	node, err := clusterNode()
	if err != nil {
		return fmt.Errorf(`%w; on a single host, set subnets, such as ["10.89.0.0/24"]`, err)
	}
	request, err := subnetRequest(c, nativeSource(c).Store, "the node's subnets", texts(node.Subnets))
	n.addresses, n.MTU = addresser{own: &hostLocal{request: request}, call: c}, cmp.Or(n.MTU, node.MTU)
	n.link = &routed{addresses: n.addresses, mtu: n.MTU, mac: mac, dns: n.DNS}
	return err
}

// clusterNode returns what the agent has found.
func clusterNode() (*ledger.Node, error) {
	node, err := ledger.FromEnvironment().Node()
	if err == nil && (node == nil || len(node.Subnets) == 0) {
		err = cni.TryAgainLater.Errorf("cleatd has not given this node a subnet; start it, or see what `cleat doctor` says of it")
	}
	return node, err
}

func (n *native) add(c *call, a *attach.Attachment) (cni.Result, error) {
	result, veth, err := n.link.plan(c, a)
	if err != nil {
		return result, err
	}
	rules := &ledger.Firewall{Ports: n.ports.plan(veth.Addresses)}
	n.ports.warnOfUnserved(a, rules.Ports)
	if needsLocalnet(rules.Ports) {
		rules.Ports.Localnet = cmp.Or(veth.Bridge.Name, veth.Host.Name)
	}
	// In a cluster, the agent's rules masquerade and forward for every pod.
	if veth.Routed == nil {
		if err := link.ClaimSubnets(veth.Bridge); err != nil {
			return result, invalid("subnets", "%w", err)
		}
		rules.Masquerade, rules.Forward = veth.Addresses, &ledger.Forward{Addresses: veth.Addresses, AdminChain: model.AdminChain, Zone: model.DefaultZone}
	}
	if veth.Routed != nil && rules.Ports == nil {
		rules = nil
	} else if rules.Driver, err = a.Driver(n.ports.preference); err != nil {
		return result, err
	}
	return n.link.make(c, a, ledger.Parts{Veth: veth, Limit: n.limits.plan(a, veth.Host, cmp.Or(n.MTU, 1500)), Firewall: rules}, result)
}

func (n *native) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return cmp.Or(c.requireRecord(recorded), n.link.check(c, ns, recorded))
}

func (n *native) status(c *call, engine *attach.Engine) error { return n.link.status(c, engine) }

func (n *native) source() *addresser { return &n.addresses }
