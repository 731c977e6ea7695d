// Package etcd keeps the cluster's shared state in etcd, in Flannel's keys.
package etcd

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/status"

	"github.com/cleatnet/cleat/internal/cluster"
)

const requestTimeout = 5 * time.Second

// Options has flanneld's options for etcd, and what is known of the local node.
type Options struct {
	Endpoints                 []string
	Prefix                    string
	KeyFile, CertFile, CAFile string
	Username, Password        string
	// A subnet's lease lasts for Duration, and is renewed at least Margin before its end.
	Duration, Margin time.Duration
	// Former are the subnets that the node had last, and FormerAddress is where it published them, if that is known.
	Former        []netip.Prefix
	FormerAddress netip.Addr
	// Identity tells this node from another that has its address, and Hostname names it to a person.
	Identity, Hostname string
}

// Registry is the cluster.Registry in etcd.
type Registry struct {
	options  Options
	settings clientv3.Config
	// formerSubnets is the original value of options.Former, which Join changes.
	formerSubnets []netip.Prefix
	// client and pools are set by Config, which comes before all else.
	client *clientv3.Client
	pools  []cluster.Pool

	mu sync.Mutex
	// entries is nil until the nodes are listed.
	entries map[string]entry
	// revision is how far the list and the watch have come.
	revision int64
	// own is the node's key as Join last found or wrote it.
	own    entry
	damage cluster.Damage
	// unconfigured says that the key config is missing.
	unconfigured bool

	// endWatch makes Follow start again from a new list.
	endWatch atomic.Pointer[context.CancelFunc]
	// usedByOthers caches usedByOther by address.
	usedByOthers sync.Map
	// lastDialError is why the last call did not get through. The client would only say that time ran out.
	lastDialError atomic.Pointer[string]

	// The rest belongs to Join.
	joinState
}

// entry is one subnet's key.
type entry struct {
	cluster.Node
	key      string
	revision int64
	lease    clientv3.LeaseID
}

// NewRegistry reads the certificates, and sends nothing.
func NewRegistry(options Options) (*Registry, error) {
	retry := backoff.DefaultConfig
	retry.BaseDelay, retry.MaxDelay = 100*time.Millisecond, 3*time.Second
	r := &Registry{options: options, formerSubnets: options.Former, settings: clientv3.Config{
		Endpoints: options.Endpoints, Logger: zap.NewNop(),
		DialTimeout: requestTimeout, DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: requestTimeout,
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: requestTimeout})},
	}}
	r.settings.DialOptions = append(r.settings.DialOptions, grpc.WithChainUnaryInterceptor(r.noteDialError),
		grpc.WithChainStreamInterceptor(r.noteBreaks))
	if options.Username != "" {
		l := &login{user: options.Username, password: options.Password}
		r.settings.DialOptions = append(r.settings.DialOptions,
			grpc.WithChainUnaryInterceptor(l.call), grpc.WithChainStreamInterceptor(l.stream))
	}
	switch {
	case len(options.Endpoints) == 0:
		return nil, cluster.Errorf("--etcd-endpoints", "it is empty; list etcd's addresses, or add --kube-subnet-mgr or --standalone")
	case (options.Username == "") != (options.Password == ""):
		return nil, cluster.Errorf("--etcd-username", "it goes with --etcd-password; give both")
	case (options.CertFile == "") != (options.KeyFile == ""):
		return nil, cluster.Errorf("--etcd-certfile", "it goes with --etcd-keyfile; give both")
	case options.CertFile+options.CAFile != "":
		var err error
		files := transport.TLSInfo{CertFile: options.CertFile, KeyFile: options.KeyFile, TrustedCAFile: options.CAFile}
		if r.settings.TLS, err = files.ClientConfig(); err != nil {
			return nil, cluster.Errorf("--etcd-cafile, --etcd-certfile or --etcd-keyfile", "%w", err)
		}
	}
	return r, nil
}

func (r *Registry) noteDialError(ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	err := invoke(ctx, method, request, reply, conn, options...)
	if err != nil {
		if _, why, found := strings.Cut(status.Convert(err).Message(), "latest balancer error: "); found {
			r.lastDialError.Store(&why)
		}
	}
	return err
}

func (r *Registry) key(elements ...string) string {
	return path.Join(append([]string{r.options.Prefix}, elements...)...)
}

func (r *Registry) subnetsKey() string { return r.key("subnets") + "/" }

// Config implements cluster.Registry.
func (r *Registry) Config(ctx context.Context) (cluster.Config, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var err error
	var answer *clientv3.GetResponse
	if r.client == nil {
		r.client, err = clientv3.New(r.settings)
	}
	if err == nil {
		answer, err = r.client.Get(ctx, r.key("config"))
	}
	if why := r.lastDialError.Swap(nil); why != nil && errors.Is(err, context.DeadlineExceeded) {
		err = errors.New(*why)
	}
	switch {
	case slices.ContainsFunc([]error{rpctypes.ErrAuthFailed, rpctypes.ErrUserEmpty, rpctypes.ErrPermissionDenied},
		func(refusal error) bool { return errors.Is(err, refusal) }):
		return cluster.Config{}, cluster.Errorf("--etcd-username",
			"%w; give a user and password that may read and write %s", err, r.key())
	case err != nil:
		return cluster.Config{}, fmt.Errorf("reach etcd at %s (check the address and the certificates): %w",
			strings.Join(r.options.Endpoints, ","), err)
	case len(answer.Kvs) == 0:
		return cluster.Config{}, fmt.Errorf("etcd has no key %s; put the network's configuration there, with the v3 API",
			r.key("config"))
	}
	config, err := cluster.ParseConfig(answer.Kvs[0].Value)
	if err == nil {
		r.pools, err = config.Pools()
	}
	if err == nil && !config.Networks[0].Addr().Is4() {
		err = cluster.Errorf("EnableIPv4", "Flannel's keys in etcd need IPv4; turn it on, or use Kubernetes")
	}
	if err != nil {
		return config, fmt.Errorf("etcd's key %s: %w", r.key("config"), err)
	}
	return config, nil
}

// Follow implements cluster.Registry. Each try starts from a new list, so no compaction can stop it.
func (r *Registry) Follow(ctx context.Context, changed func()) {
	cluster.Persist(ctx, r.subnetsKey(), func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), 30*time.Minute)
		defer cancel()
		r.endWatch.Store(&cancel)
		revision, err := r.list(ctx)
		if err != nil {
			return err
		}
		r.check(ctx)
		changed()
		checks := time.NewTicker(checkEvery)
		defer checks.Stop()
		for batches := r.client.Watch(ctx, r.subnetsKey(), clientv3.WithPrefix(), clientv3.WithRev(revision+1)); ; {
			select {
			case <-checks.C:
				if r.check(ctx) {
					return nil
				}
			case batch, open := <-batches:
				if !open || ctx.Err() != nil {
					return nil
				} else if err := batch.Err(); err != nil {
					return fmt.Errorf("watch: %w", err)
				}
				r.noteEvents(batch.Events)
				changed()
			}
		}
	})
}

func (r *Registry) noteEvents(events []*clientv3.Event) {
	for _, event := range events {
		deleted := event.Type == clientv3.EventTypeDelete
		r.mu.Lock()
		if deleted && string(event.Kv.Key) == r.own.key {
			r.damage.Note(time.Now())
		}
		r.mu.Unlock()
		r.note(event.Kv, deleted)
		r.mu.Lock()
		r.revision = event.Kv.ModRevision
		r.mu.Unlock()
	}
}

func (r *Registry) list(ctx context.Context) (revision int64, _ error) {
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	answer, err := r.client.Get(ctx, r.subnetsKey(), clientv3.WithPrefix())
	if err != nil {
		return 0, fmt.Errorf("list: %w", err)
	}
	entries := make(map[string]entry, len(answer.Kvs))
	for _, pair := range answer.Kvs {
		entries[string(pair.Key)] = r.entryOf(pair)
	}
	rewritten := r.historyDiffers(ctx, entries)
	r.mu.Lock()
	defer r.mu.Unlock()
	if rewritten || answer.Header.Revision < r.revision || r.lacksOwn(entries) {
		r.damage.Note(time.Now())
	}
	r.entries, r.revision = entries, answer.Header.Revision
	return answer.Header.Revision, nil
}

func (r *Registry) entryOf(pair *mvccpb.KeyValue) entry {
	key := string(pair.Key)
	return entry{decode(strings.TrimPrefix(key, r.subnetsKey()), pair.Value), key, pair.ModRevision, clientv3.LeaseID(pair.Lease)}
}

// note takes in a change, unless a later one to that key is known.
func (r *Registry) note(pair *mvccpb.KeyValue, deleted bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch key := string(pair.Key); {
	case r.entries[key].revision > pair.ModRevision:
	case deleted:
		delete(r.entries, key)
	default:
		r.entries[key] = r.entryOf(pair)
	}
}

// entryAt returns the entry that has an address. If there are several, it is the first that fits the pools.
func (r *Registry) entryAt(addr netip.Addr) (best entry, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range r.entries {
		if !addr.IsValid() || e.Ends.V4.Address != addr {
			continue
		}
		fits, bestFits := r.pools[0].Has(e.Ends.V4.Subnet), r.pools[0].Has(best.Ends.V4.Subnet)
		if !found || fits && !bestFits || fits == bestFits && e.key < best.key {
			best, found = e, true
		}
	}
	return best, found
}

// Profile implements cluster.Registry.
func (r *Registry) Profile(addr netip.Addr) (cluster.Profile, error) {
	own, found := r.entryAt(addr)
	if found && r.usedByOther(addr) {
		own = entry{} // Otherwise this node's devices would get the other node's MAC addresses, and keep them.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.entries == nil {
		return cluster.Profile{}, cluster.ErrNotListed
	}
	own.Ends.V4.Address = addr
	for _, e := range r.entries {
		// Before the node has chosen an address, that of its last subnet's key is the one to keep.
		if !addr.IsValid() && slices.Contains(r.formerSubnets, e.Ends.V4.Subnet) {
			own.Ends.V4.Address, own.Ends.V6.Address = e.Ends.V4.Address, e.Ends.V6.Address
		}
	}
	return cluster.Profile{Published: own.Node}, nil
}

// Nodes implements cluster.Registry.
func (r *Registry) Nodes() []cluster.Node {
	r.mu.Lock()
	defer r.mu.Unlock()
	nodes := make([]cluster.Node, 0, len(r.entries))
	for _, e := range r.entries {
		nodes = append(nodes, e.Node)
	}
	return nodes
}

// MarkReady implements cluster.Registry. etcd has no key for readiness, so it does nothing.
func (*Registry) MarkReady(context.Context) error { return nil }

// Close implements cluster.Registry.
func (r *Registry) Close() {
	if r.client != nil {
		r.withdrawPresence()
		_ = r.client.Close()
	}
}
