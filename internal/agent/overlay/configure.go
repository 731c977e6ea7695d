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
	"time"

	"github.com/cleatnet/cleat/internal/agent/overlay/hostgw"
	"github.com/cleatnet/cleat/internal/agent/overlay/mesh"
	"github.com/cleatnet/cleat/internal/agent/overlay/udp"
	"github.com/cleatnet/cleat/internal/agent/overlay/vxlan"
	"github.com/cleatnet/cleat/internal/agent/overlay/wireguard"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/etcd"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/ledger"
)

var backends = map[string]func(cluster.Config) (mesh.Backend, error){
	"host-gw": hostgw.New, "udp": udp.New, "vxlan": vxlan.New, "wireguard": wireguard.New,
}

func newBackend(config cluster.Config) (mesh.Backend, error) {
	if build := backends[config.BackendType]; build != nil {
		return build(config)
	}
	return nil, cluster.Errorf("Backend.Type", "%.40q is not supported; use one of %s", config.BackendType, strings.Join(slices.Sorted(maps.Keys(backends)), ", "))
}

// prepare reads what the overlay's last agent has left.
func (n *network) prepare() error {
	n.recall()
	if n.former, _ = subnetenv.Read(n.subnetFile); n.agent.Options.Kubernetes {
		return nil
	}
	host, err := kernel.OwnIdentity()
	if err != nil {
		return err
	}
	options := n.etcd
	options.Former, options.Identity = n.former.Subnets, fmt.Sprintf("%s/%d/%d", ledger.NewEpoch(host).Boot, host.Cookie, host.Inode)
	options.Hostname, _ = os.Hostname()
	if last := n.recalled; last != nil {
		options.FormerAddress = last.Self.Ends.V4.Address
	}
	n.registry, err = etcd.NewRegistry(options)
	return err
}

// configure waits for the network's configuration, and for the host to be free of flanneld.
func (n *network) configure(ctx context.Context) (backend mesh.Backend, err error) {
	for {
		if n.config, err = n.registry.Config(ctx); err == nil {
			backend, err = newBackend(n.config)
		}
		if err == nil && migrate.FlanneldRuns() {
			err = errors.New("flanneld is running on this host; stop it, and the agent takes over")
		}
		// A bad configuration in etcd may be damage. While the last one is known, the running pods are better served by waiting.
		if _, invalid := errors.AsType[cluster.Invalid](err); invalid && n.recalled == nil || err == nil || ctx.Err() != nil {
			return backend, err
		} else if n.routes.SetErr(err) {
			slog.Warn("waiting", "reason", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}
