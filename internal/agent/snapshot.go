package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"net/netip"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Snapshot is all that features know of each other. A published one never changes, nor does anything that it points to.
type Snapshot struct {
	// Ready says that every required job's last round has succeeded. The runner publishes it.
	Ready bool
	// SocketsRestored counts how often the runner has found a socket deleted, and probably the other files of the run directory.
	SocketsRestored int
	// Validating says that a feature has yet to check its configuration against the host. Most tasks wait until it is false.
	Validating bool

	// AnswersPlugins says that plugins need this very agent on the host's socket, so that it outranks any other agent.
	// It must be published by the end of Setup.
	AnswersPlugins bool
	// MultiNetwork says that the agent serves pods with several networks.
	MultiNetwork bool

	// Overlay identifies the overlay that the agent runs or removes, and is nil if there is none. Its Slot is valid once tasks run.
	Overlay *ledger.Overlay
	// Config is the pod network's configuration, and nil until that is known.
	Config *cluster.Config
	// Calico is the node as Calico's other nodes know it. It is nil until calico-node has left the host, and the cluster has
	// the node's addresses.
	Calico *calico.Node
	// BGPConverged says that the kernel has the routes of every BGP peer, or that the restart time of the missing ones is over.
	// It is also true if the node has no peers, and it never becomes false again.
	BGPConverged bool
	// ServiceRanges are the ranges of Services' addresses that BGPConfiguration has the nodes advertise.
	ServiceRanges []netip.Prefix
	// Previous is the node as the last agent saved it, or nil.
	Previous *ledger.Node
	// Wanted is the node's subnets, MTU and firewall settings. It is nil until the routes to the peers are in place.
	Wanted *ledger.Node
	// InForce is the last Wanted whose firewall rules are in the kernel and which plugins can read, or nil.
	InForce *ledger.Node
	// PolicyInForce says that every kind of policy has been listed, and that the kernel enforces them for every pod of the node.
	PolicyInForce bool
	// FelixRemains says that the host may have rules of Felix's, which drop the traffic of any new pod.
	FelixRemains bool

	// FlowPolicy is nil unless the agent enforces NetworkPolicy. It must be published by the end of Setup, and so must OnDrop.
	FlowPolicy FlowPolicy
	// OnDrop, if set, is told of each packet in the log of denied ones.
	OnDrop func(agentapi.Drop)

	// Each of BeforeRules must succeed before each write of the firewall rules, and so before plugins can read a new node.
	BeforeRules []func(engine *attach.Engine, wanted *ledger.Node) error
}

// FlowPolicy is what NetworkPolicy knows of connections.
type FlowPolicy interface {
	// Informed reports whether the pods and the policies have been read. Until then, Describe would miss or misname connections.
	Informed() bool
	// Describe adds the pods and the deciding rules to the record of a connection that has passed this node. It reports whether
	// either end is a pod here. own reports whether an address is the host's.
	Describe(record *agentapi.FlowRecord, own func(netip.Addr) bool) (here bool)
	// Propose sets what some policies that are not applied would do to each record's connections.
	Propose(ctx context.Context, objects []json.RawMessage, records []agentapi.FlowRecord) error
	// Unlogged returns how many denied packets the kernel has left out of its log since the agent started.
	Unlogged() uint64
}

// LatestNode returns the node that this agent wants, or else the one that the last agent saved, or nil.
func (s *Snapshot) LatestNode() *ledger.Node { return cmp.Or(s.Wanted, s.Previous) }

// Snapshot returns the current one, and never blocks.
func (a *Agent) Snapshot() *Snapshot { return a.snapshot.Load() }

// Publish replaces the snapshot with a copy that change has edited.
func (a *Agent) Publish(change func(*Snapshot)) {
	a.publishing.Lock()
	defer a.publishing.Unlock()
	before := a.Snapshot()
	now := *before
	change(&now)
	a.snapshot.Store(&now)
	for _, notify := range a.onChange {
		notify(before, &now)
	}
}

// OnChange registers a function that sees each new snapshot. It should only wake jobs, and must neither block nor publish.
// A node is published only if it differs from the last, so comparing the pointers is enough.
func (a *Agent) OnChange(notify func(before, now *Snapshot)) { a.onChange = append(a.onChange, notify) }
