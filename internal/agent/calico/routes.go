package calico

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// view is the cluster as the last round routed it.
type view struct {
	*topology
	host     mesh.Host
	tunnel   mesh.Tunnel
	refusals map[string]error
	// lacking says why the node has no part in one of the families.
	lacking error
}

func (n *network) handleEvent(event kernel.Event) {
	// While something is missing, any new link or address may be it.
	missing := n.routes.Err() != nil || n.families.Err() != nil
	mayHelp := missing && (event.Type == unix.RTM_NEWLINK || event.Type == unix.RTM_NEWADDR)
	if (mayHelp || n.mesh.NeedsSync(event)) && !n.kernelChanged.Swap(true) {
		time.AfterFunc(50*time.Millisecond, n.routes.Wake) // Events come in bursts.
	}
}

// route is a round of the job routes. It keeps the devices and the routes, and then publishes the node.
func (n *network) route(context.Context) error {
	nodes := n.kubernetes.Calico.Nodes()
	self := nodes[n.kubernetes.NodeName]
	if self == nil {
		return n.keepLast(fmt.Errorf("the cluster has no node %q; check NODE_NAME, or wait for the kubelet to register it", n.kubernetes.NodeName))
	}
	t, faults := readTopology(n.kubernetes.Calico, self, nodes)
	if len(t.Pools) == 0 {
		return n.keepLast(errors.Join(faults, errors.New("the cluster has no IPPool for pods; create one")))
	}
	var err error
	if t.Kubelet, err = n.kubernetes.Nodes.Kubelet(); err != nil {
		return n.keepLast(err)
	} else if err := instance.RefuseOverlap(n.agent.Ledger, n.own.Slot, t.networks()); err != nil {
		return n.keepLast(err)
	} else if err := n.apply(t); err != nil {
		return err
	}
	if !reflect.DeepEqual(t, n.last) {
		n.last = t
		n.cache.Replace(t)
	}
	v := n.view.Load()
	if faults = errors.Join(faults, v.lacking); n.families.SetErr(faults) && faults != nil {
		slog.Warn(faults.Error())
	}
	for _, family := range v.host.Families {
		if *self.Address.Of(family) != *n.addresses.Load().Of(family) {
			n.membership.Wake()
			return agent.Blocked("the cluster to have the node's address")
		}
	}
	if n.agent.Snapshot().Calico != self {
		n.agent.Publish(func(s *agent.Snapshot) { s.Calico = self })
	}
	n.own.PublishNode(n.describe(v))
	if n.files.Err() != nil {
		n.files.Wake()
	}
	return v.awaitTunnelAddresses()
}

// keepLast routes by the last good topology, for the pods that are running, and returns why there is no newer one.
// A restored backup or deleted definitions can take the node or all pools away.
func (n *network) keepLast(why error) error {
	if n.last == nil {
		return why
	}
	return errors.Join(why, n.apply(n.last))
}

// apply gives the kernel the devices and the routes of a topology.
func (n *network) apply(t *topology) error {
	v := &view{topology: t, host: n.planner.host, tunnel: n.planner.tunnel, lacking: cmp.Or(n.view.Load(), new(view)).lacking}
	var noIPIP error
	if want := needsOf(t); n.kernelChanged.Swap(false) || want != n.needs || time.Since(n.refreshedAt) >= agent.CompareEvery {
		n.refreshedAt = time.Time{}
		if err := n.refresh(v, want); errors.Is(err, errNoIPIP) {
			noIPIP = err // The other pools still need their routes.
		} else if err != nil {
			return err
		} else {
			n.needs, n.refreshedAt = want, time.Now()
		}
	}
	plan := n.planner.plan(t)
	outcome, err := n.mesh.SyncPaths(t.networks(), plan.own, plan.paths)
	for i, refusal := range outcome.Refusals {
		plan.refusals[plan.peers[i]] = refusal
	}
	v.refusals = plan.refusals
	n.view.Store(v)
	if n.metrics.NoteSync(outcome, err, len(t.Nodes)-1, plan.refusals); err != nil {
		n.refreshedAt = time.Time{}
	}
	return errors.Join(noIPIP, err)
}

// refresh finds the underlay, and makes or repairs the devices on it.
func (n *network) refresh(v *view, want needs) (err error) {
	var addresses kernel.PerFamily[netip.Prefix]
	v.host, addresses, v.lacking = n.locate(v.topology, want)
	if !slices.ContainsFunc(v.host.Families, func(family kernel.Family) bool { return *want.families.Of(family) }) {
		return v.lacking
	}
	// A node with no pod forwards too: Services' traffic, and what routers send it.
	for _, family := range v.host.Families {
		if !*want.families.Of(family) {
			continue
		} else if err := link.EnableForwarding(family, n.agent.Ledger); err != nil {
			return err
		}
	}
	if v.tunnel, err = ensureDevices(v.host, want, v.tunnel); err != nil && !errors.Is(err, errNoIPIP) {
		return err
	}
	n.metrics.NoteDevices(v.tunnel)
	n.mesh.SetDevices(v.host, v.tunnel)
	n.planner.host, n.planner.tunnel = v.host, v.tunnel
	if before := n.addresses.Swap(&addresses); before == nil || *before != addresses {
		for _, family := range v.host.Families {
			slog.Info("using", "backend", v.backend(), "link", v.host.Underlays.Of(family).Name,
				"address", addresses.Of(family), "mtu", podMTU(v.host, v.tunnel))
		}
	}
	return err
}

// describe returns the node as the firewall and the plugins need it.
func (n *network) describe(v *view) ledger.Node {
	options := n.agent.Options.Network
	node := ledger.Node{
		Slot: n.own.Slot, Networks: v.networks(), MTU: podMTU(v.host, v.tunnel),
		Subnets: kernel.Aggregate(v.subnets(func(name string) bool { return name == v.Self })[v.Self]),
		Calico: &ledger.CalicoNode{
			Name: v.Self, NATOutgoing: v.ranges(func(p pool) bool { return p.NATOutgoing }),
			AcceptsPods: v.Settings.acceptsPods(), FollowsKubeProxy: v.Settings.followsKubeProxy(),
			AfterHostRules: strings.EqualFold(v.Settings.ChainInsertMode, "Append"),
		},
		Forward: options.Forward, Masquerade: true, RandomPorts: !options.FixedPorts, Exempt: options.Exempt,
		Uplink: v.host.Underlays.Of(v.host.Families[0]).Name, KubeletPort: v.Kubelet.KubeletPort,
		MultiNetwork: n.agent.Snapshot().MultiNetwork,
	}
	if random, given := v.Settings.override("MASQFullyRandom"); given && !random {
		node.RandomPorts = false
	}
	if !strings.EqualFold(v.Settings.ServiceLoopPrevention, "Disabled") {
		node.Calico.ServiceRanges = n.agent.Snapshot().ServiceRanges
	}
	for _, one := range devicesOf(&v.tunnel) {
		if one.Index == 0 {
			continue
		}
		node.Calico.Tunnels = append(node.Calico.Tunnels, ledger.CalicoTunnel{Device: one.Name, Family: one.family, Port: one.Port})
		if one.Port != 0 {
			node.OpenPorts = []uint16{one.Port}
			node.Untranslated = append(node.Untranslated, netip.AddrPortFrom(v.host.Underlays.Of(one.family).Local, one.Port))
		}
	}
	if len(node.Calico.Tunnels) > 0 {
		node.TunnelSenders = v.senders()
	}
	direct := v.ranges(func(p pool) bool { return p.CrossSubnet || p.Encapsulation == calico.Unencapsulated })
	for _, family := range v.host.Families {
		if len(kernel.OfFamily(direct, family)) > 0 {
			node.Segments = append(node.Segments, v.host.Underlays.Of(family).NodeSegments(nil)...)
		}
	}
	return node
}

// awaitTunnelAddresses keeps the node from being ready before other nodes can route to it.
func (v *view) awaitTunnelAddresses() error {
	for _, one := range devicesOf(&v.tunnel) {
		expected := v.ranges(func(p pool) bool { return p.GivesTunnelAddress && p.Encapsulation == one.encapsulation })
		if one.Index != 0 && len(kernel.OfFamily(expected, one.family)) > 0 && !v.Nodes[v.Self].tunnelAddress(one.encapsulation, one.family).IsValid() {
			return agent.Blocked("an address for " + one.Name)
		}
	}
	return nil
}
