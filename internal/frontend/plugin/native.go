package plugin

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"

	spec "github.com/containernetworking/cni/pkg/types"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// native is the type "cleat": a whole network in one process and one firewall
// transaction. With subnets it is one host's bridge, and without, the node's part of a cluster.
type native struct {
	Subnets []string `json:"subnets"`
	Bridge  string   `json:"bridge"`
	MTU     int      `json:"mtu"`
	Backend string   `json:"backend"`
	DNS     spec.DNS `json:"dns"`
	hostBridgeKeys
	portKeys
	exemptKeys

	link      linkMaker
	addresses addressSource
	ports     portmap
	limits    bandwidth
}

// hostBridgeKeys are the native type's that need subnets.
type hostBridgeKeys struct {
	Gateways []string `json:"gateways"`
	// Routes, even none, take the place of the default routes.
	Routes   []routeKeys `json:"routes"`
	Internal bool        `json:"internal"`
	Isolate  bool        `json:"isolate"`
}

// linkMaker is a way to join a container to the host: by a bridge, or routed.
type linkMaker interface {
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
	return attach.Source{Store: store, Calico: store.Routed && onCalicoNode()}
}

func (n *native) prepare(c *call) error {
	n.ports.Backend, n.ports.portKeys = n.Backend, n.portKeys
	if err := cmp.Or(n.ports.prepareKeys(c), n.limits.prepareKeys(c)); err != nil {
		return err
	}
	if n.Subnets == nil {
		return n.prepareRouted(c)
	} else if len(n.Subnets) == 0 {
		return invalid("subnets", `it is empty; list one for each address, such as ["10.89.0.0/24"]`)
	}
	store := nativeSource(c).Store
	local, err := n.leases(c, store)
	if n.Internal && len(n.IPMasqExempt) > 0 {
		err = invalid("ipMasqExempt", "nothing leaves an internal network; keep one of the two keys")
	}
	if err := cmp.Or(err, n.prepareExempt(true)); err != nil {
		return err
	}
	n.addresses = addressSource{own: local, call: c}
	onBridge := &bridge{
		Bridge: store.Bridge, MTU: n.MTU, DNS: n.DNS, IsGateway: true,
		IsDefaultGateway: n.Routes == nil && !n.Internal, IPMasq: true, HairpinMode: true,
		addresses: n.addresses, preference: n.ports.preference,
	}
	n.link = onBridge
	return onBridge.prepareLink(c)
}

// leases asks for an address from each subnet.
func (n *native) leases(c *call, store ledger.Store) (local *hostLocal, err error) {
	var sets rangeSets
	for i, text := range n.Subnets {
		sets.addWhole(fmt.Sprintf("subnets[%d]", i), text)
	}
	for i, text := range n.Gateways {
		key := fmt.Sprintf("gateways[%d]", i)
		gateway, err := parseAddr(key, text)
		j := slices.IndexFunc(sets.sets, func(set ipam.RangeSet) bool { return set.Contains(gateway) })
		if j < 0 {
			return nil, cmp.Or(sets.err, err, invalid(key, "%.80q is no host's address in any of the subnets", text))
		}
		sets.sets[j][0].Gateway = gateway
	}
	local = new(hostLocal)
	for i, keys := range n.Routes {
		route, err := keys.parse(fmt.Sprintf("routes[%d].", i))
		if err != nil {
			return nil, err
		}
		local.result.Routes = append(local.result.Routes, route)
	}
	local.request, err = sets.request(c, store)
	return local, err
}

func (n *native) prepareRouted(c *call) error {
	for _, given := range []struct {
		key string
		set bool
	}{
		{"bridge", n.Bridge != ""}, {"gateways", n.Gateways != nil},
		{"routes", n.Routes != nil}, {"internal", n.Internal}, {"isolate", n.Isolate},
	} {
		if given.set {
			return invalid("subnets", `it is missing, and %s needs it; list one for each address, such as ["10.89.0.0/24"]`, given.key)
		}
	}
	if len(n.IPMasqExempt) > 0 {
		return invalid("ipMasqExempt", "in a cluster it is cleatd that masquerades; give it --masquerade-exempt")
	}
	mac, err := c.requestedMAC()
	if err := cmp.Or(err, validateMTU("mtu", n.MTU)); err != nil {
		return err
	}
	node, err := clusterNode()
	if err != nil {
		return fmt.Errorf(`%w; on a single host, set subnets, such as ["10.89.0.0/24"]`, err)
	}
	n.addresses, n.MTU = addressSource{call: c}, cmp.Or(n.MTU, node.MTU)
	if node.Calico != nil {
		n.addresses.own, err = nativePools(c)
	} else {
		local := new(hostLocal)
		local.request, err = subnetRequest(c, nativeSource(c).Store, "the node's subnets", texts(node.Subnets))
		n.addresses.own = local
	}
	n.link = &routed{addresses: n.addresses, mtu: n.MTU, mac: mac, dns: n.DNS}
	return err
}

// clusterNode returns the node's subnets and MTU, as the agent has found them.
func clusterNode() (*ledger.Node, error) {
	node, err := ledger.FromEnvironment().Node()
	if err == nil && (node == nil || len(node.Subnets) == 0 && node.Calico == nil) {
		err = cni.TryAgainLater.Errorf("cleatd has not given this node a subnet; start it, or see what `cleat doctor` says of it")
	}
	return node, err
}

func (n *native) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if onBridge, ok := n.link.(*bridge); ok && n.MTU == 0 {
		mtu, err := link.DefaultMTU(onBridge.Bridge, n.addresses.gateways(), a.Ledger)
		if err != nil {
			return cni.Result{}, err
		}
		n.MTU, onBridge.MTU = mtu, mtu
	}
	result, veth, err := n.link.plan(c, a)
	if err != nil {
		return result, err
	}
	rules := new(ledger.Firewall)
	if !n.Internal {
		rules.Ports = n.ports.plan(veth.Addresses)
		n.ports.warnOfUnserved(a, rules.Ports)
	} else if len(n.ports.mappings) > 0 {
		// That is no error, since runtimes send a container's mappings to each of its networks.
		a.Warn("host port %s is not published on this network, which is internal", n.ports.mappings[0])
	}
	if needsLocalnet(rules.Ports) {
		rules.Ports.Localnet = cmp.Or(veth.Bridge.Name, veth.Host.Name)
	}
	// In a cluster, the agent's rules masquerade and forward for every pod.
	if veth.Routed == nil {
		if err := link.ClaimSubnets(veth.Bridge); err != nil {
			return result, invalid("subnets", "%w", err)
		}
		n.connect(rules, veth)
	}
	if veth.Routed != nil && rules.Ports == nil {
		rules = nil
	} else if rules.Driver, err = n.ports.driver(a, rules.Ports); err != nil {
		return result, err
	}
	return n.link.make(c, a, ledger.Parts{Veth: veth, Limit: n.limits.plan(a, veth.Host, cmp.Or(n.MTU, 1500)), Firewall: rules}, result)
}

// connect adds the rules for the traffic between a bridge's container and the world beyond the bridge.
func (n *native) connect(rules *ledger.Firewall, veth *ledger.Veth) {
	rules.Forward = &ledger.Forward{Addresses: veth.Addresses, AdminChain: model.AdminChain, Zone: model.DefaultZone}
	if !n.Internal {
		rules.Masquerade, rules.Exempt = veth.Addresses, n.exempt
	}
	if n.Internal || n.Isolate {
		families := slices.DeleteFunc(slices.Clone(kernel.Families), func(f kernel.Family) bool {
			return len(kernel.OfFamily(veth.Addresses, f)) == 0
		})
		rules.Isolation = &ledger.Isolation{Bridge: veth.Bridge.Name, Closed: n.Internal, Families: families}
	}
}

func (n *native) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return cmp.Or(c.checkRecorded(ns, recorded), n.link.check(c, ns, true))
}

func (n *native) status(c *call, engine *attach.Engine) error { return n.link.status(c, engine) }

func (n *native) source() *addressSource { return &n.addresses }

// Native runs one verb of the type "cleat" in this process, for a runtime that does not speak CNI.
// variables stand in for the environment, which is not read.
func Native(verb string, variables map[string]string, config []byte) ([]byte, error) {
	c := &call{plugin: "cleat", verb: verb, getenv: func(name string) string { return variables[name] }}
	started := time.Now()
	out, err := c.run(bytes.NewReader(config))
	c.count(started, err)
	if err != nil {
		ledger.FromEnvironment().Log(ledger.Event{
			Kind: ledger.Failed, Plugin: c.plugin, Key: c.key, Pod: c.pod(), Detail: verb + ": " + err.Error(),
		})
	}
	return out, err
}

// ValidateNative reports why ADD would refuse a configuration of that type. It changes nothing.
func ValidateNative(config []byte) error {
	c := &call{plugin: "cleat", verb: "STATUS", getenv: func(string) string { return "" }}
	if err := c.read(bytes.NewReader(config)); err != nil {
		return err
	}
	return c.prepare(new(native))
}
