package overlay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agent/overlay/hostgw"
	"github.com/cleatnet/cleat/internal/agent/overlay/udp"
	"github.com/cleatnet/cleat/internal/agent/overlay/vxlan"
	"github.com/cleatnet/cleat/internal/agent/overlay/wireguard"
	"github.com/cleatnet/cleat/internal/agent/podnetwork"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/etcd"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/ledger"
)

var constructors = map[string]func(cluster.Config) (mesh.Backend, error){
	"host-gw": hostgw.New, "udp": udp.New, "vxlan": vxlan.New, "wireguard": wireguard.New,
}

func backendTypes() []string { return slices.Sorted(maps.Keys(constructors)) }

func newBackend(config cluster.Config) (mesh.Backend, error) {
	if build := constructors[config.BackendType]; build != nil {
		return build(config)
	}
	names := strings.Join(backendTypes(), ", ")
	return nil, cluster.Errorf("Backend.Type", "%.40q is not supported; use one of %s", config.BackendType, names)
}

// loadLastState reads what the overlay's last agent has left. With etcd it also makes the client, which needs the former subnets.
func (n *network) loadLastState() error {
	n.loadCache()
	if n.formerEnv, _ = subnetenv.Read(n.subnetFile); n.agent.Options.Kubernetes {
		return nil
	}
	host, err := kernel.OwnIdentity()
	if err != nil {
		return err
	}
	options := n.etcd
	options.Former, options.Identity = n.formerEnv.Subnets, fmt.Sprintf("%s/%d/%d", ledger.NewEpoch(host).Boot, host.Cookie, host.Inode)
	options.Hostname, _ = os.Hostname()
	if last := n.cached; last != nil {
		options.FormerAddress = last.Self.Ends.V4.Address
	}
	n.registry, err = etcd.NewRegistry(options)
	return err
}

// run waits for the configuration and the list of nodes, and then runs the jobs until ctx ends.
// Until the cluster has answered, the offline replay keeps the routes.
func (n *network) run(ctx context.Context) error {
	defer n.registry.Close()
	defer n.mesh.Use(nil)
	if err := podnetwork.WatchRouting(ctx, n.handleEvent); err != nil {
		return err
	}
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer n.cache.Start(ctx, n.cached)()
	stopReplay := n.startOfflineReplay(ctx)
	if err := n.awaitConfig(ctx); err != nil {
		stopReplay()
		return err
	}
	config := n.config
	n.agent.Publish(func(s *agent.Snapshot) { s.Config = &config })
	n.routes.SetErr(agent.Blocked("the list of the cluster's nodes"))
	listing, listed := context.WithCancel(ctx)
	defer listed()
	helpers.Go(func() { n.registry.Follow(ctx, func() { listed(); n.routes.Wake(); n.membership.Wake() }) })
	<-listing.Done()
	if stopReplay(); n.mesh.Backend == nil || !n.cached.Config.Equal(n.config) {
		if err := n.openBackends(n.config, n.registry.Nodes()); err != nil {
			return err
		}
	}
	if cache := n.cached; cache != nil && cache.Config.Equal(n.config) {
		n.routed, n.profile, n.damage = cache.Self, cache.Profile, cache.Damage
		n.profile.Published = cache.Self
		n.retainer.Complete(cache.Peers, cluster.Damage{}, time.Now())
	}
	n.cached = nil
	agent.RunJobs(ctx, n.routes, n.membership, n.files, n.podRoutes, n.trials, n.podMTUs)
	return nil
}

// awaitConfig waits for the network's configuration, and for the host to be free of flanneld.
func (n *network) awaitConfig(ctx context.Context) (err error) {
	for {
		if n.config, err = n.registry.Config(ctx); err == nil {
			_, err = newBackend(n.config)
		}
		if err == nil && migrate.FlanneldRuns() {
			err = errors.New("flanneld is running on this host; stop it, and the agent takes over")
		}
		// A bad configuration in etcd may mean that etcd is damaged. If the last good one is cached,
		// waiting serves the running pods better than exiting does.
		if _, invalid := errors.AsType[cluster.Invalid](err); invalid && n.cached == nil || err == nil || ctx.Err() != nil {
			return err
		} else if n.routes.SetErr(err) {
			slog.Warn("waiting", "reason", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}
