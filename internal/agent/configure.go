package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/adopt"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/etcd"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/overlay"
	"github.com/cleatnet/cleat/internal/overlay/hostgw"
	"github.com/cleatnet/cleat/internal/overlay/udp"
	"github.com/cleatnet/cleat/internal/overlay/vxlan"
	"github.com/cleatnet/cleat/internal/overlay/wireguard"
	"github.com/cleatnet/cleat/internal/subnetenv"
)

var backends = map[string]func(cluster.Config) (overlay.Backend, error){
	"host-gw": hostgw.New, "udp": udp.New, "vxlan": vxlan.New, "wireguard": wireguard.New,
}

func newBackend(config cluster.Config) (overlay.Backend, error) {
	if build := backends[config.BackendType]; build != nil {
		return build(config)
	}
	return nil, cluster.Errorf("Backend.Type", "%.40q is not supported; use one of %s", config.BackendType, strings.Join(slices.Sorted(maps.Keys(backends)), ", "))
}

func readNetConf(path string) (config cluster.Config, _ error) {
	file, err := os.Open(path)
	if err != nil {
		return config, cluster.Errorf("--net-config-path", "%w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, cluster.MaxConfigBytes+1))
	if err == nil {
		config, err = cluster.ParseConfig(data)
	}
	if err == nil {
		_, err = newBackend(config)
	}
	if err != nil {
		return config, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// prepare makes the registry. config is that of Kubernetes; etcd holds its own.
func (n *network) prepare(config cluster.Config) (err error) {
	n.former, _ = subnetenv.Read(n.subnetFile)
	if !n.kubernetes {
		host, err := kernel.OwnIdentity()
		if err != nil {
			return err
		}
		options := n.etcd
		options.Former, options.Identity = n.former.Subnets, fmt.Sprintf("%s/%d/%d", ledger.NewEpoch(host).Boot, host.Cookie, host.Inode)
		options.Hostname, _ = os.Hostname()
		n.registry, err = etcd.NewRegistry(options)
		return err
	}
	client, err := kube.Connect(n.access)
	if err != nil {
		return err
	}
	name := os.Getenv("NODE_NAME")
	if pod, namespace := os.Getenv("POD_NAME"), os.Getenv("POD_NAMESPACE"); name == "" && pod != "" && namespace != "" {
		if name, err = client.NodeOf(context.Background(), namespace, pod); err != nil {
			return err
		}
	} else if name == "" {
		return cluster.Errorf("NODE_NAME", "it is not set; set it to this node's name in Kubernetes, or set POD_NAME and POD_NAMESPACE")
	}
	n.registry, err = kube.NewRegistry(client, name, n.annotationPrefix, config)
	return err
}

// configure waits for the network's configuration, and for the host to be free of flanneld.
func (n *network) configure(ctx context.Context) (err error) {
	for {
		if n.config, err = n.registry.Config(ctx); err == nil {
			n.mesh.Backend, err = newBackend(n.config)
		}
		if err == nil && adopt.FlanneldRuns() {
			err = errors.New("flanneld is running on this host; stop it, and the agent takes over")
		}
		if _, invalid := errors.AsType[cluster.Invalid](err); invalid || err == nil || ctx.Err() != nil {
			return err
		} else if before := n.routes.trouble.Swap(new(err.Error())); *before != err.Error() {
			slog.Warn("waiting", "reason", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}
