package bgp

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// inputs follows all that a plan depends on in the API server.
type inputs struct {
	kubernetes *agent.Kubernetes
	changed    func()

	configurations calico.Collection[peering.Configuration]
	peers          calico.Collection[peering.Peer]
	filters        calico.Collection[peering.Filter]
	secrets        secrets
	// services is nil while no configuration has a range of Services' addresses.
	services *services
	// awaitsBIRD concerns only sessions that carry no route, so no plan waits for it to be known.
	awaitsBIRD atomic.Bool
}

func newInputs(kubernetes *agent.Kubernetes, secretNamespace string, changed func()) *inputs {
	in := &inputs{kubernetes: kubernetes, changed: changed}
	in.secrets = secrets{kubernetes.Client, secretNamespace, changed, map[string]*secret{}}
	in.configurations.Resource, in.peers.Resource = peering.ConfigurationResource, peering.PeerResource
	// Calico has had BGPFilter only since 3.26.
	in.filters.Resource, in.filters.Optional = peering.FilterResource, true
	shared := kubernetes.Calico
	for _, register := range []func(func()){
		in.configurations.OnChange, in.peers.OnChange, in.filters.OnChange,
		shared.OnNodeChange, shared.Pools.OnChange, shared.Blocks.OnChange, shared.Affinities.OnChange,
	} {
		register(changed)
	}
	return in
}

func (in *inputs) follow(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { in.configurations.Follow(ctx, in.kubernetes.Client) })
	running.Go(func() { in.peers.Follow(ctx, in.kubernetes.Client) })
	running.Go(func() { followCalicoNode(ctx, in.kubernetes.Client, &in.awaitsBIRD, in.changed) })
	in.filters.Follow(ctx, in.kubernetes.Client)
	running.Wait()
	return nil
}

func (in *inputs) objects() peering.Objects {
	return peering.Objects{Configurations: in.configurations.All(), Peers: in.peers.All(), Filters: in.filters.All()}
}

// nodeIsDeleted reports whether the cluster is known to lack this node, whose blocks may then go to others.
func (in *inputs) nodeIsDeleted() bool {
	return in.kubernetes.Calico.Listed() && in.kubernetes.Calico.Nodes()[in.kubernetes.NodeName] == nil
}

// plan returns the node's plan. It calls readHost only if a filter needs the host's routes.
//
// A speaker's first plan must be whole, since peers drop what they are not sent again. A later one does without the Services
// and Secrets that it is the first to need, until those arrive.
func (in *inputs) plan(ctx context.Context, self *calico.Node, pods []netip.Prefix, first bool,
	readHost func() (peering.Host, error),
) (*peering.Plan, error) {
	shared := in.kubernetes.Calico
	if !shared.Listed() || !in.configurations.Listed() || !in.peers.Listed() || !in.filters.Listed() {
		return nil, agent.Blocked("Calico's objects from the API server")
	}
	whole := true
	cluster := peering.Cluster{
		Objects: in.objects(), Nodes: shared.Nodes(), Pods: pods, AwaitsBIRD: in.awaitsBIRD.Load(),
		Pools: shared.Pools.All(), Blocks: shared.Blocks.All(), Affinities: shared.Affinities.All(),
		Secret: func(name string) (map[string][]byte, error) {
			data, err := in.secrets.get(ctx, name)
			whole = whole && !errors.Is(err, errUnread)
			return data, err
		},
	}
	if len(cluster.Pools) == 0 {
		// A restored backup or deleted definitions can take all away from under running pods.
		return nil, agent.Blocked("an IPPool")
	}
	if cluster.AdvertisesServices() {
		if in.services == nil {
			in.services = followServices(ctx, in.kubernetes.Client, self.Name, in.changed)
		}
		cluster.Services, whole = in.services.all()
	} else if in.services != nil {
		in.services.stop()
		in.services = nil
	}
	if cluster.ReadsHost() {
		var err error
		if cluster.Host, err = readHost(); err != nil {
			return nil, err
		}
	}
	plan, err := cluster.PlanFor(self)
	if err != nil {
		return nil, err
	} else if in.secrets.sweep(); first && !whole {
		return nil, agent.Blocked("the Services and Secrets that BGP needs")
	}
	return plan, nil
}
