package overlay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/ledger"
)

// view is the cluster as the last round saw it.
type view struct {
	mesh.Topology
	tunnel    mesh.Tunnel
	underlays kernel.PerFamily[mesh.Underlay]
	refusals  map[int]error
}

func (n *network) handleEvent(event kernel.Event) {
	if event.Type == unix.RTM_NEWLINK {
		n.podRoutes.Wake()
		if n.resizeDue.Load() != nil {
			n.podMTUs.Wake()
		}
	}
	// While the job fails, any new link or address may be the one that it lacks.
	mayHelp := n.routes.Err() != nil && slices.Contains([]uint16{unix.RTM_NEWLINK, unix.RTM_NEWADDR}, event.Type)
	if (mayHelp || n.mesh.NeedsSync(event)) && !n.kernelChanged.Swap(true) {
		time.AfterFunc(50*time.Millisecond, n.routes.Wake) // Events come in bursts.
	}
}

// route is a round of the job routes. It keeps the devices and the peers' routes, and then publishes the node.
func (n *network) route(context.Context) error {
	profile, profileErr := n.registry.Profile(n.host.Underlays.V4.Public)
	first := n.advert.Load() == nil
	neverRouted := first && n.routed.Name == ""
	if _, invalid := errors.AsType[cluster.Invalid](profileErr); invalid && first {
		n.agent.Stop(profileErr)
	} else if errors.Is(profileErr, cluster.ErrNoSubnet) && first {
		n.noSubnet.Store(true) // The job membership would find out, but it does nothing before there is an advert.
		n.files.Wake()
	}
	self := n.self.Load()
	if self != nil {
		n.dropLostSubnets(self.Subnets())
	} else if n.noSubnet.Load() {
		n.dropLostSubnets(nil)
	}
	switch {
	case profileErr != nil && neverRouted:
		return profileErr
	case profileErr != nil:
		profile = n.profile // The pods that run still need their routes.
	}
	// What the node has published follows from the profile's other fields, so a change in it is no reason to refresh the underlay.
	n.profile.Published = profile.Published
	changed := n.kernelChanged.Swap(false) || profile != n.profile
	if changed || time.Since(n.refreshedAt) >= agent.CompareEvery || n.noPeers && len(n.registry.Nodes()) > 1 {
		if err := n.refreshUnderlay(profile); err != nil {
			n.refreshedAt = time.Time{}
			return err
		}
	}
	if self != nil && n.hasSubnets(*self) {
		n.routed = *self
		return cmp.Or(n.sync(*self), profileErr)
	} else if n.hasSubnets(n.routed) && (profileErr != nil || n.joinFailed.Load()) {
		return cmp.Or[error](n.sync(n.routed), profileErr, agent.Blocked("a subnet"))
	}
	return cmp.Or[error](profileErr, agent.Blocked("a subnet"))
}

func (n *network) hasSubnets(node cluster.Node) bool {
	return !slices.ContainsFunc(n.host.Families, func(family kernel.Family) bool { return !node.Ends.Of(family).Subnet.IsValid() })
}

// dropLostSubnets stops plugins from leasing addresses out of a subnet that is no longer the node's own.
func (n *network) dropLostSubnets(own []netip.Prefix) {
	lost := func(subnet netip.Prefix) bool { return !slices.Contains(own, subnet) }
	if node := n.agent.Snapshot().LatestNode(); node != nil && slices.ContainsFunc(node.Subnets, lost) {
		reduced := *node
		reduced.Subnets, reduced.Former = nil, n.formerSubnets(nil)
		n.own.PublishNode(reduced)
	}
}

// refreshUnderlay finds the node's address and link, and makes or repairs the tunnel's devices.
// If that shows a bad configuration on the first try, it stops the agent.
func (n *network) refreshUnderlay(profile cluster.Profile) error {
	first := n.advert.Load() == nil
	families := slices.DeleteFunc(slices.Clone(kernel.Families), func(family kernel.Family) bool {
		return len(kernel.OfFamily(n.config.Networks, family)) == 0 && (len(n.config.Networks) > 0 || !profile.Subnets.Of(family).IsValid())
	})
	if n.routed.Name == "" {
		ranges := append([]netip.Prefix{profile.Subnets.V4, profile.Subnets.V6}, n.config.Networks...)
		if err := instance.RefuseOverlap(n.ledger, n.own.Slot, ranges); err != nil {
			return err
		}
	}
	host, guessed, err := n.locate(families, profile, n.registry.Nodes(), n.config)
	if err != nil {
		if first {
			n.agent.Stop(err)
		}
		return err
	}
	if known, err := n.registry.Profile(host.Underlays.V4.Public); err == nil {
		host.Published = known.Published
	}
	tunnel, err := n.ensureDevices(host)
	if _, invalid := errors.AsType[cluster.Invalid](err); invalid && first {
		n.agent.Stop(err)
	}
	if err != nil {
		return err
	}
	n.profile, n.host, n.tunnel, n.guessed, n.refreshedAt = profile, host, tunnel, guessed, time.Now()
	if first {
		n.resumeChange()
	}
	n.recordBackends()
	if n.advertise(); first {
		// Pods' packets may pass through this process, and they need every core.
		if _, routesPeers := n.mesh.Backend.(mesh.PeerRouter); routesPeers {
			agent.UseAllCores()
		}
		n.agent.Publish(func(s *agent.Snapshot) { s.Validating = false })
	}
	return nil
}

// advertise asks for the node to be published with the devices that it has now.
func (n *network) advertise() {
	advert := cluster.Advert{Guessed: n.guessed}
	for _, family := range n.host.Families {
		advert.Ends.Of(family).Address = cmp.Or(*n.profile.Overwrite.Of(family), n.host.Underlays.Of(family).Public)
	}
	advert.Node = n.ownChange().Describe(advert.Node)
	before := n.advert.Swap(&advert)
	if before == nil || before.Ends != advert.Ends || before.Backend != advert.Backend {
		for _, family := range n.host.Families {
			slog.Info("using", "backend", n.config.BackendType, "link", n.host.Underlays.Of(family).Name,
				"address", advert.Ends.Of(family).Address, "mtu", n.tunnel.MTU())
		}
	}
	if before == nil || before.Node != advert.Node {
		n.membership.Wake()
	}
}

func (n *network) locate(
	families []kernel.Family, profile cluster.Profile, nodes []cluster.Node, config cluster.Config,
) (mesh.Host, bool, error) {
	at := mesh.ClusterInfo{Families: families, Profile: profile, Nodes: nodes, Pods: config.Networks}
	if len(at.Pods) == 0 {
		at.Pods = []netip.Prefix{profile.Subnets.V4, profile.Subnets.V6}
	}
	n.noPeers = len(nodes) <= 1
	host, guessed, err := n.locator.Locate(at)
	host.Slot, host.Others = n.own.Slot, instance.OtherSlots(n.ledger, n.own.Slot)
	return host, guessed, err
}

// sync puts the peers' routes and neighbour entries in place, and then publishes the node, which asks for its firewall rules.
func (n *network) sync(self cluster.Node) error {
	topology := mesh.Topology{Self: self.Over(offerOf(n.tunnel)), Networks: n.config.Networks, FormerBackends: n.backends.formerTypes()}
	// Damage is read after the nodes, so that it accounts for any node that the list lacks.
	nodes := n.registry.Nodes()
	if damage := n.registry.Damage(); damage.Last.After(n.damage.Last) {
		n.damage = damage
	}
	nodes = n.retainer.Complete(nodes, n.damage, time.Now())
	topology.Peers = slices.DeleteFunc(nodes, func(node cluster.Node) bool { return node.Name == self.Name })
	keepConnections := keepMasqueraded(self.Subnets(), n.chooseBackends(self, topology.Peers))
	keepConnections()
	outcome, err := n.syncPeers(topology, n.tunnel)
	keepConnections()
	if err != nil {
		n.refreshedAt = time.Time{}
		return err
	}
	n.updateCache(topology, outcome.Changes > 0 || len(n.tunnel.Former) > 0)
	node := ledger.Node{
		Slot: n.own.Slot, Networks: outcome.Networks, Subnets: self.Subnets(), MTU: n.podMTU(self.Subnets()),
		Forward: n.shared.Forward, Masquerade: n.masquerade, RandomPorts: n.masquerade && !n.shared.FixedPorts, Exempt: n.shared.Exempt,
		Uplink: n.host.Underlays.Of(n.host.Families[0]).Name, KubeletPort: n.profile.KubeletPort,
		MultiNetwork: n.agent.Snapshot().MultiNetwork,
	}
	if n.noSubnet.Load() {
		node.Subnets = nil
	}
	if node.Former = n.formerSubnets(node.Subnets); len(n.config.Networks) == 0 && len(node.Former) > 0 {
		node.Networks = kernel.Aggregate(slices.Concat(node.Networks, node.Former))
	}
	n.addTunnelRules(&node, topology.Peers)
	n.own.PublishNode(node)
	n.advanceChange(&node)
	return nil
}

// addTunnelRules fills in what the firewall must know of the node's tunnels.
func (n *network) addTunnelRules(node *ledger.Node, peers []cluster.Node) {
	tunnels := n.tunnel.All()
	for _, family := range n.host.Families {
		underlay := n.host.Underlays.Of(family)
		if slices.ContainsFunc(tunnels, func(tunnel mesh.Tunnel) bool { return tunnel.Direct }) {
			node.Segments = append(node.Segments, underlay.NodeSegments(peers)...)
		}
		for _, tunnel := range tunnels {
			port := tunnel.Families.Of(family).Port
			if port != 0 && tunnel.Type != "wireguard" && !slices.Contains(node.OpenPorts, port) {
				node.OpenPorts = append(node.OpenPorts, port)
			}
			if tunnel.KeepsMarks {
				node.Untranslated = append(node.Untranslated, netip.AddrPortFrom(underlay.Local, port))
			}
		}
	}
}

func (n *network) ensureDevices(host mesh.Host) (mesh.Tunnel, error) {
	host.Published = publishedOver(host.Published, n.backends.wanted().Type)
	tunnel, err := n.mesh.EnsureDevices(host)
	if unfit, is := errors.AsType[unfitBackend](err); is {
		slog.Warn("giving up a former back end", "backend", unfit.backendType, "reason", unfit.cause)
		n.dropBackends([]string{unfit.backendType})
		return n.ensureDevices(host)
	}
	n.metrics.NoteDevices(tunnel)
	return tunnel, err
}

// syncPeers writes the kernel's entries for the peers, and logs and counts what it had to change.
func (n *network) syncPeers(topology mesh.Topology, tunnel mesh.Tunnel) (mesh.Outcome, error) {
	outcome, err := n.mesh.Sync(topology)
	n.view.Store(&view{topology, tunnel, n.mesh.Underlays(), outcome.Refusals})
	refusals := make(map[string]error, len(outcome.Refusals))
	for i, refusal := range outcome.Refusals {
		// In etcd a node's name is its address, which several leases can have.
		refusals[fmt.Sprint(topology.Peers[i].Name, " ", topology.Peers[i].Subnets())] = refusal
	}
	n.metrics.NoteSync(outcome, err, len(topology.Peers), refusals)
	return outcome, err
}

// podMTU returns the MTU of pods' links, which must take the largest packet that any of the tunnels brings.
// It keeps the MTU that flanneld gave the running pods, because all ports of a bridge must agree.
// On vxlan over IPv6, that MTU is 20 bytes too large.
func (n *network) podMTU(subnets []netip.Prefix) (largest int) {
	for _, tunnel := range n.tunnel.All() {
		mtu, vxlanOverIPv6 := tunnel.MTU(), tunnel.Type == "vxlan" && tunnel.Families.V6.MTU != 0
		if vxlanOverIPv6 && n.formerEnv.MTU == mtu+20 && slices.Equal(n.formerEnv.Subnets, subnets) {
			mtu = n.formerEnv.MTU
		}
		largest = max(largest, mtu)
	}
	return largest
}
