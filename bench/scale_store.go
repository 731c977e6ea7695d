package main

import (
	"context"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	scaleNetConf = `{"Network":"10.0.0.0/8","Backend":{"Type":"vxlan"}}`
	tunnelDevice = "flannel.1"
)

// remote is the number of a node that is registered, and has no host.
type remote int

// subnet leaves 10.0.0.0/16 to the real node.
func (r remote) subnet() netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 1 + byte(r>>8), byte(r), 0}), 24)
}

func (r remote) address() netip.Addr {
	return netip.AddrFrom4([4]byte{198, 18, byte(r >> 7), 1 + byte(r&127)})
}
func (r remote) mac() net.HardwareAddr { return net.HardwareAddr{2, 0xbe, 0, 0, byte(r >> 8), byte(r)} }
func (r remote) name() string          { return fmt.Sprintf("worker-%04d.zone-a.example.net", int(r)) }
func (r remote) backendData() string   { return fmt.Sprintf(`{"VNI":1,"VtepMAC":"%s"}`, r.mac()) }

// store is where a cluster's nodes are registered. add and remove return once the server has acknowledged the write.
type store interface {
	name() string
	// flags returns the flags that make an agent use this store.
	flags() []string
	add(remote) error
	remove(remote) error
}

// storeOpener readies a store for the agent on a node, whose LAN runs etcd.
type storeOpener func(nettest.TB, *nettest.Node) (store, error)

type etcdStore struct{ client *clientv3.Client }

func openEtcd(t nettest.TB, node *nettest.Node) (store, error) {
	node.LAN.Configure(scaleNetConf)
	client, err := dialEtcd(t, node.LAN)
	return etcdStore{client}, err
}

func dialEtcd(t nettest.TB, lan *nettest.LAN) (*clientv3.Client, error) {
	dial := grpc.WithContextDialer(func(ctx context.Context, address string) (conn net.Conn, err error) {
		err = lan.Do(func() error {
			conn, err = new(net.Dialer).DialContext(ctx, "tcp", address)
			return err
		})
		return conn, err
	})
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{nettest.EtcdURL}, DialOptions: []grpc.DialOption{dial}})
	if err != nil {
		return nil, fmt.Errorf("connect to etcd: %w", err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return client, nil
}

func (etcdStore) name() string    { return "etcd" }
func (etcdStore) flags() []string { return []string{"--etcd-endpoints=" + nettest.EtcdURL} }

func (etcdStore) key(r remote) string {
	return fmt.Sprintf("/coreos.com/network/subnets/%s-%d", r.subnet().Addr(), r.subnet().Bits())
}

func (s etcdStore) add(r remote) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	lease, err := s.client.Grant(ctx, int64(24*time.Hour/time.Second))
	if err != nil {
		return fmt.Errorf("get a lease: %w", err)
	}
	value := fmt.Sprintf(`{"PublicIP":"%s","PublicIPv6":null,"BackendType":"vxlan","BackendData":%s}`, r.address(), r.backendData())
	_, err = s.client.Put(ctx, s.key(r), value, clientv3.WithLease(lease.ID))
	return err
}

func (s etcdStore) remove(r remote) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	_, err := s.client.Delete(ctx, s.key(r))
	return err
}

var apiServerFlag = flag.String("apiserver", "", "the `program` kube-apiserver; without it, Kubernetes is left out")

// findAPIServer returns a path that holds inside a host, or none.
func findAPIServer() (string, error) {
	if *apiServerFlag == "" {
		return "", nil
	}
	return filepath.Abs(*apiServerFlag)
}

const nodesPath = "/api/v1/nodes"

type kubernetesStore struct {
	server  *nettest.APIServer
	netConf string
}

func kubernetesOpener(apiServer string) storeOpener {
	return func(t nettest.TB, node *nettest.Node) (store, error) {
		s, err := startKubernetes(t, node.LAN, apiServer)
		if err != nil {
			return nil, err
		}
		return s, s.register(node, "measured", netip.MustParsePrefix("10.0.1.0/24"))
	}
}

func startKubernetes(t nettest.TB, lan *nettest.LAN, apiServer string) (kubernetesStore, error) {
	s := kubernetesStore{lan.StartAPIServer(apiServer), filepath.Join(t.TempDir(), "net-conf.json")}
	return s, os.WriteFile(s.netConf, []byte(scaleNetConf), 0o600)
}

// register adds a node that has a host.
func (s kubernetesStore) register(node *nettest.Node, name string, podCIDR netip.Prefix) error {
	node.Env = append(node.Env, "NODE_NAME="+name)
	return s.server.Create(nodesPath, nodeObject(name, netip.MustParseAddr(node.V4), podCIDR, nil))
}

func (kubernetesStore) name() string { return "Kubernetes" }

func (s kubernetesStore) flags() []string {
	return []string{"--kube-subnet-mgr", "--kubeconfig-file=" + s.server.Kubeconfig, "--net-config-path=" + s.netConf}
}

func (s kubernetesStore) add(r remote) error {
	const prefix = "flannel.alpha.coreos.com/"
	return s.server.Create(nodesPath, nodeObject(r.name(), r.address(), r.subnet(), map[string]string{
		prefix + "kube-subnet-manager": "true", prefix + "backend-type": "vxlan",
		prefix + "backend-data": r.backendData(), prefix + "public-ip": r.address().String(),
	}))
}

func (s kubernetesStore) remove(r remote) error { return s.server.Delete(nodesPath + "/" + r.name()) }
