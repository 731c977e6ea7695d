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

	"github.com/cleatnet/cleat/internal/agent/overlay/hostgw"
	"github.com/cleatnet/cleat/internal/agent/overlay/mesh"
	"github.com/cleatnet/cleat/internal/agent/overlay/udp"
	"github.com/cleatnet/cleat/internal/agent/overlay/vxlan"
	"github.com/cleatnet/cleat/internal/agent/overlay/wireguard"
	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/etcd"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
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

// readFile reads the file that a flag names, and gives it to parse.
func readFile(flag, path string, parse func([]byte) error) error {
	file, err := os.Open(path)
	if err != nil {
		return cluster.Errorf(flag, "%w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, cluster.MaxConfigBytes+1))
	if len(data) > cluster.MaxConfigBytes {
		err = fmt.Errorf("the configuration is larger than the limit of %d KiB", cluster.MaxConfigBytes>>10)
	} else if err == nil {
		err = parse(data)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// prepare reads all that is given in files, and changes nothing.
func (a *agent) prepare() (err error) {
	var config cluster.Config
	if a.network != nil && a.kubernetes {
		err = readFile("--net-config-path", a.netConf, func(data []byte) (err error) {
			if config, err = cluster.ParseConfig(data); err == nil {
				_, err = newBackend(config)
			}
			return err
		})
	}
	if a.secondary != nil && a.multusConfig != "" && err == nil {
		err = readFile("--multus-config", a.multusConfig, func(data []byte) (err error) {
			// Decode gives the line of a syntax error.
			if err = cluster.Decode("", bom.Trim(data), new(struct{})); err == nil {
				a.secondary.daemon, err = multinet.ParseDaemon(data)
			}
			return err
		})
	}
	if err == nil {
		err = a.enterHost()
	}
	if err == nil && (a.secondary != nil || a.network != nil && a.kubernetes) {
		err = a.connect(config)
	}
	return err
}

// prepare reads what the overlay's last agent has left. A nil network has nothing to do.
func (n *network) prepare() error {
	if n == nil {
		return nil
	}
	n.recall()
	if n.former, _ = subnetenv.Read(n.subnetFile); n.kubernetes {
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

// connect prepares all that needs Kubernetes.
func (a *agent) connect(config cluster.Config) error {
	client, err := kube.Connect(a.access)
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
	a.questions = a.newQuestions(client, name)
	a.questions.later = make(chan func(context.Context) error, 1024)
	nodes, err := kube.NewRegistry(client, name, a.annotationPrefix, config)
	if a.network != nil && a.kubernetes {
		a.network.registry = nodes
	}
	a.enforcer = newEnforcer(a, client, nodes, name)
	if a.secondary != nil && err == nil {
		a.secondary.join(nodes)
	}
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
		} else if n.routes.setFailure(err) {
			slog.Warn("waiting", "reason", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}
