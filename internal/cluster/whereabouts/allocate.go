package whereabouts

import (
	"cmp"
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Pools is one node's access to the cluster's IPPools. It is safe for concurrent use.
type Pools struct {
	store
	pods *kube.Pods
	editor
	callOrder
	ledger *ledger.Ledger
	claims *claims
	// loadCaches reads what earlier processes have stored, once.
	loadCaches func()
	// own is nil where no agent runs, and the node then has no claim.
	own *ownAddresses
	// listed says that every node's claim has been read at least once, by the watch or by an allocation.
	listed atomic.Bool
}

// New returns the Pools of a namespace. period is how often to look for unused addresses, and how long their holders must
// have been missing from the API.
func New(pods *kube.Pods, namespace string, host *ledger.Ledger, period time.Duration) *Pools {
	missing := &absences{period: period, now: time.Now, byKey: map[string]absence{}}
	p := &Pools{
		store: store{pods.Client, namespace}, pods: pods, editor: editor{writeLock: make(chan struct{}, 1)}, ledger: host,
		claims: &claims{client: pods.Client, absences: missing, byNode: map[string]claim{}},
	}
	p.loadCaches = sync.OnceFunc(func() {
		if p.own != nil {
			p.claims.load(host)
		} else {
			missing.load(host)
		}
	})
	return p
}

// allocationCall is the state of one call to Allocate.
type allocationCall struct {
	*Pools
	agentapi.AllocateRequest
	holder
	allocation allocation
	// reserved is read once an overlapping pool has blocked an address.
	reserved map[string]reservation
	// listedFor is the UID of the pool for which it has read every node's claim.
	listedFor string
}

// Allocate returns an address from each span. A repeated request gets the same addresses.
func (p *Pools) Allocate(ctx context.Context, request agentapi.AllocateRequest,
	node string) (allocated agentapi.Allocation, _ error) {
	leave, err := p.enter(ctx, request.Key.ContainerID)
	if err != nil {
		return allocated, err
	}
	defer leave()
	p.loadCaches()
	d := &allocationCall{Pools: p, AllocateRequest: request, holder: holder{node: node},
		allocation: allocation{ID: request.Key.ContainerID, IfName: request.Key.IfName}}
	if request.Pod.Namespace != "" {
		pod, err := p.pods.Get(ctx, request.Pod)
		if err != nil {
			return allocated, err
		}
		if d.allocation.PodRef, d.node = request.Pod.String(), cmp.Or(pod.Spec.NodeName, node); request.Sticky {
			d.set = pod.StatefulSet()
		}
	}
	allocated.Namespace = p.namespace
	for _, span := range request.Spans {
		for _, earlier := range allocated.Addresses {
			span.Exclude = append(span.Exclude, kernel.SingleIP(earlier.Addr()))
		}
		addr, err := d.take(ctx, span)
		if cni.CodeOf(err) == cni.NoAddress && d.makeRoom(ctx, span) == nil {
			addr, err = d.take(ctx, span)
		}
		if err != nil {
			return allocated, err
		}
		allocated.Addresses = append(allocated.Addresses, netip.PrefixFrom(addr, span.Subnet.Bits()))
	}
	return allocated, d.claim(ctx, allocated.Addresses)
}

// makeRoom frees the unused addresses of a span that is full.
func (d *allocationCall) makeRoom(ctx context.Context, span agentapi.Span) error {
	if len(d.claimedElsewhere(span)) > 0 {
		if err := d.claims.refreshAll(ctx); err != nil {
			return err
		}
	}
	if d.own == nil {
		defer d.claims.absences.store(d.ledger)
	}
	full, err := d.load(ctx, poolName(d.Network, span.Subnet))
	if full == nil {
		return err
	}
	return d.reclaim(ctx, full, d.newExistsCache())
}

// claim publishes the addresses, and then looks at their pools again. If a pool is lost after that check, whoever recreates
// it finds the claim. A loss before the check is repaired here.
func (d *allocationCall) claim(ctx context.Context, addresses []netip.Prefix) error {
	if d.own == nil {
		return nil
	} else if err := d.own.load(ctx); err != nil {
		return err
	}
	all := make([]ownAddress, len(addresses))
	for i, address := range addresses {
		all[i] = ownAddress{Namespace: d.namespace, Network: d.Network, Address: address,
			Allocation: d.allocation, Set: d.set, Unreserved: !d.Exclusive}
		d.own.add(all[i])
	}
	err := d.own.publishIfAllowed(ctx)
	for _, one := range all {
		if err == nil {
			err = cmp.Or(d.putBack(ctx, one), d.requireAlone(ctx, one))
		}
	}
	return err
}

// requireAlone fails if another node claims one of this node's addresses. A pool that was rolled back can offer an interface
// the allocation that it had before it was last unplugged.
func (d *allocationCall) requireAlone(ctx context.Context, one ownAddress) error {
	for _, node := range d.claims.claimants(one.Network, one.Address) {
		if node == d.own.Name {
			continue
		} else if _, _, err := d.claims.refresh(ctx, node); err != nil {
			return err
		} else if d.claims.of(node).has(one.Network, one.Address) {
			return cni.TryAgainLater.Errorf("node %s has %s, which the IPPool %s has lost track of",
				node, one.Address.Addr(), one.pool())
		}
	}
	return nil
}

// check makes sure that a pool lists every address that a node claims. It waits for no node, so a slow or dead one holds up
// nothing.
func (d *allocationCall) check(ctx context.Context, p *pool) (err error) {
	// A pool that other programs keep changing would have the nodes listed for ever, so after one listing the watch has to be
	// enough.
	if d.listedFor != p.Metadata.UID && (!p.checked || d.own != nil && !d.listed.Load()) {
		if err = d.claims.refreshAll(ctx); err == nil {
			d.listedFor, p.checked = p.Metadata.UID, true
			d.listed.Store(true)
		} else if apierrors.IsForbidden(err) && d.own == nil {
			return nil // A plugin's own kubeconfig need not have that right.
		}
	} else {
		err = d.claims.confirm(ctx, p)
	}
	if err == nil && d.claims.addPlaceholders(p) && d.own != nil {
		d.own.Wake()
	}
	return err
}

// claimedElsewhere returns what nodes claim in the pools that overlap a span's. That protects an address whose reservation is
// lost.
func (d *allocationCall) claimedElsewhere(span agentapi.Span) map[netip.Addr]string {
	return d.claims.in(d.Network, func(subnet netip.Prefix) bool {
		return d.Exclusive && subnet != span.Subnet && subnet.Overlaps(span.Subnet)
	})
}

// take allocates until it has an address that no overlapping pool has.
func (d *allocationCall) take(ctx context.Context, span agentapi.Span) (netip.Addr, error) {
	for {
		p, err := d.allocate(ctx, span)
		if err != nil {
			return netip.Addr{}, err
		}
		addr := d.held(p, span)
		if !d.Exclusive {
			return addr, nil
		}
		if alone, err := d.reserve(ctx, objectName(d.Network, addr.String()), d.allocation, d.set == ""); alone || err != nil {
			return addr, err
		}
		if d.reserved, err = d.reservations(ctx); err != nil {
			return addr, err
		}
		if _, err := d.rewrite(ctx, d.store, p, p.offsetOf(addr), (*pool).clearOffset); err != nil {
			return addr, err
		}
	}
}

func (d *allocationCall) held(p *pool, span agentapi.Span) netip.Addr {
	return p.find(span, func(a allocation) bool { return a.of(d.Key) })
}

// allocate returns a pool in which the request holds an address of the span.
func (d *allocationCall) allocate(ctx context.Context, span agentapi.Span) (*pool, error) {
	for {
		p, err := d.editOrCreate(ctx, d.Network, span.Subnet, d.check, func(p *pool) error {
			if d.held(p, span).IsValid() {
				return nil
			}
			addr, err := d.choose(p, span)
			if err == nil {
				p.give(p.offsetOf(addr), d.allocation, d.holder)
				p.noteSpan(span)
			}
			return err
		})
		// A later change in the same write may have taken the address back.
		if err != nil || d.held(p, span).IsValid() {
			return p, err
		}
	}
}

// editOrCreate changes a subnet's pool. The first to ask makes it.
func (p *Pools) editOrCreate(ctx context.Context, network string, subnet netip.Prefix,
	prepare func(context.Context, *pool) error, apply func(*pool) error) (*pool, error) {
	for name := poolName(network, subnet); ; {
		written, err := p.submit(ctx, &edit{in: p.store, pool: name, prepare: prepare, apply: func(now *pool) error {
			if now.Spec.Range.Masked() != subnet {
				return cni.InvalidConfig.Errorf("the IPPool %s has the range %s, not %s; delete it", name, now.Spec.Range, subnet)
			}
			return apply(now)
		}})
		if written == nil && err == nil {
			err = p.createPool(ctx, name, subnet)
		}
		if written != nil || err != nil {
			return written, err
		}
	}
}

func (d *allocationCall) choose(p *pool, span agentapi.Span) (netip.Addr, error) {
	former := p.find(span, func(a allocation) bool {
		return d.set != "" && a.PodRef == d.allocation.PodRef && a.IfName == d.allocation.IfName
	})
	if holder := p.Spec.Allocations[p.offsetOf(former)]; former.IsValid() && holder.ID != parked {
		// The plugin reaps on this code, and that sandbox may be a dead one of its node's.
		return former, cni.NoAddress.Errorf("%s is still held by the pod's earlier sandbox %.12s; the pod gets it once that has ended", former, holder.ID)
	}
	addr := former
	if !addr.IsValid() {
		claimed := d.claimedElsewhere(span)
		addr = p.free(span, func(addr netip.Addr) bool {
			_, reserved := d.reserved[objectName(d.Network, addr.String())]
			return reserved || claimed[addr] != ""
		})
	}
	if !addr.IsValid() {
		return addr, cni.NoAddress.Errorf("no address is free from %s to %s; see the holders with `kubectl -n %s get ippool %s -o yaml`, or widen the range",
			span.First, span.Last, d.namespace, p.Metadata.Name)
	}
	return addr, nil
}
