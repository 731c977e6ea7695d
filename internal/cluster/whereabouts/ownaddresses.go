package whereabouts

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Node is the host that an agent keeps the pools for.
type Node struct {
	Name string
	// MayLive returns false for an attachment that is proven dead.
	MayLive func(*ledger.Record) bool
	// HasPod says whether the watch shows a pod's object on this node.
	HasPod func(ledger.Pod) bool
	// Scan looks at the host's network namespaces, and returns a test for whether one may have an address.
	Scan func() (inUse func(netip.Addr) bool)
	// Wake asks for a call of Keep.
	Wake func()
}

// ownAddress is an address that a sandbox on this node has, with all that it takes to put it back.
// Its allocation is a placeholder if nothing says which sandbox that is.
type ownAddress struct {
	Namespace  string       `json:"namespace"`
	Network    string       `json:"network,omitempty"`
	Address    netip.Prefix `json:"address"`
	Allocation allocation   `json:"allocation"`
	// Set is the StatefulSet of its holder. Foreign says that Whereabouts gave the address out, and so that it has no holder.
	Set     string `json:"set,omitempty"`
	Foreign bool   `json:"foreign,omitempty"`
	// Unreserved says that overlapping ranges are not checked.
	Unreserved bool `json:"unreserved,omitempty"`
}

func (h ownAddress) pool() string { return poolName(h.Network, h.Address.Masked()) }

func (h ownAddress) sameAddress(other ownAddress) bool {
	return h.Address == other.Address && h.Network == other.Network
}

func (h ownAddress) same(other ownAddress) bool {
	return h.sameAddress(other) && h.Allocation.ID == other.Allocation.ID
}

// returnKey identifies an attachment's release of its addresses in one pool.
type returnKey struct {
	key  ledger.Key
	pool string
}

func (d returnKey) of(h ownAddress) bool { return h.Allocation.of(d.key) && h.pool() == d.pool }

// ownAddressesCache keeps the node's addresses across a restart of the agent. The ledger has only those that Cleat allocated.
const ownAddressesCache = "pools"

// ownAddresses is the node's own addresses, and publishes them as its claim.
type ownAddresses struct {
	Node
	ledger *ledger.Ledger
	claims *claims
	// namespace is where the agent's pools are.
	namespace string
	// writeLock allows one write of the claim at a time. Each write carries all changes so far.
	writeLock chan struct{}
	// audits is keyed by the pool's name. Only Keep uses it, and nextSweep.
	audits map[string]audit
	// nextSweep is when all pools are next read.
	nextSweep time.Time

	mu  sync.Mutex
	all []ownAddress
	// loaded says that all has what the last agent left.
	loaded bool
	// returned has when each recent return began. Its record and its allocation outlast that, and must not bring the address
	// back into the claim.
	returned map[returnKey]time.Time
	// changes counts the changes to all, and published counts those that have been written to the Node.
	changes, published int
	// written is the time of the last claim that this agent sent. The next is later than that, and than outdated.
	written, outdated time.Time
}

func (h *ownAddresses) list() []ownAddress {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.all)
}

func (h *ownAddresses) has(one ownAddress) bool { return slices.ContainsFunc(h.list(), one.same) }

// add takes note of an address that was just allocated.
func (h *ownAddresses) add(one ownAddress) {
	h.mu.Lock()
	maps.DeleteFunc(h.returned, func(d returnKey, _ time.Time) bool { return d.of(one) })
	h.mu.Unlock()
	h.adopt(one)
}

// adopt takes note of an address that was found in the ledger, a pool or a claim, unless it is being released.
func (h *ownAddresses) adopt(one ownAddress) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for d := range h.returned {
		if d.of(one) {
			return
		}
	}
	if _, placed := one.Allocation.standsFor(); placed.After(h.outdated) {
		h.outdated = placed
	}
	if one.Allocation.isPlaceholder() && slices.ContainsFunc(h.all, one.sameAddress) {
		return
	}
	h.all = slices.DeleteFunc(h.all,
		func(other ownAddress) bool { return other.sameAddress(one) && other.Allocation.isPlaceholder() })
	if at := slices.IndexFunc(h.all, one.same); at < 0 {
		h.all = append(h.all, one)
		h.changes++
	} else if one.Set != "" {
		h.all[at].Set = one.Set // The ledger does not know it.
	}
}

// drop reports whether there was anything to drop.
func (h *ownAddresses) drop(test func(ownAddress) bool) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	before := len(h.all)
	h.all = slices.DeleteFunc(h.all, test)
	h.changes += before - len(h.all)
	return len(h.all) < before
}

// withdraw takes an attachment's addresses out of the claim, and reports whether it had any.
func (h *ownAddresses) withdraw(ctx context.Context, request agentapi.ReturnRequest) (held bool, _ error) {
	if err := h.load(ctx); err != nil {
		return false, err
	}
	for _, subnet := range request.Subnets {
		d := returnKey{request.Key, poolName(request.Network, subnet)}
		h.mu.Lock()
		h.returned[d] = time.Now()
		h.mu.Unlock()
		held = h.drop(d.of) || held
	}
	return held, h.publishIfAllowed(ctx)
}

// load must come before the first claim, which would otherwise leave out the pods that run already.
func (h *ownAddresses) load(ctx context.Context) error {
	h.mu.Lock()
	loaded := h.loaded
	h.mu.Unlock()
	if loaded {
		return nil
	}
	var cached []ownAddress
	h.ledger.LoadCache(ownAddressesCache, &cached)
	for _, one := range cached {
		h.adopt(one)
	}
	if _, err := h.readLedger(); err != nil {
		return err
	} else if _, _, err := h.claims.refresh(ctx, h.Name); err != nil && !isRefusal(err) {
		return err
	}
	last := h.claims.of(h.Name)
	h.adoptClaim(last)
	if !last.Time.IsZero() {
		h.announce()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.loaded = true
	return nil
}

// announce makes sure that a first claim is written, even an empty one. The other agents may still have the claim of an
// earlier node of this name.
func (h *ownAddresses) announce() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.written.IsZero() {
		h.changes++
	}
}

// adoptClaim keeps the addresses of the last agent's claim that only the kernel still knows of.
func (h *ownAddresses) adoptClaim(last claim) {
	scan := sync.OnceValue(h.Scan)
	for _, claimed := range last.Pools {
		for _, addr := range claimed.Addresses {
			one := ownAddress{Namespace: h.namespace, Network: claimed.Network,
				Address: netip.PrefixFrom(addr, claimed.Range.Bits()), Allocation: placeholder(h.Name, last.Time)}
			if claimed.Range.Contains(addr) && !slices.ContainsFunc(h.list(), one.sameAddress) && scan()(addr) {
				h.adopt(one)
			}
		}
	}
}

// readLedger adopts the addresses of the living attachments, and returns all records.
func (h *ownAddresses) readLedger() (records, error) {
	entries, err := h.ledger.All()
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if entry.Record != nil {
			h.adoptRecord(entry.Record)
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.returned, func(d returnKey, since time.Time) bool {
		return time.Since(since) > 2*returnLimit && !records(entries).mayHave(d.key.ContainerID)
	})
	return entries, nil
}

// records is one reading of the ledger.
type records []ledger.Entry

func (r records) mayHave(containerID string) bool {
	return slices.ContainsFunc(r, func(e ledger.Entry) bool { return e.Record == nil || e.Record.ContainerID == containerID })
}

// confirm reports whether an address's container has a record, unless its interface has since been plugged again with other
// addresses.
func (r records) confirm(one ownAddress) bool {
	moved := false
	for _, entry := range r {
		if entry.Record == nil || !one.Allocation.of(entry.Record.Key) {
			continue
		}
		for _, step := range entry.Record.Steps {
			if step.Pooled != nil && (len(step.Pooled.Addresses) == 0 || slices.Contains(step.Pooled.Addresses, one.Address)) {
				return true
			}
			moved = moved || step.Pooled != nil
		}
	}
	return !moved && r.mayHave(one.Allocation.ID)
}

func (h *ownAddresses) adoptRecord(record *ledger.Record) {
	a := allocation{ID: record.ContainerID, IfName: record.IfName}
	if record.Pod.Namespace != "" {
		a.PodRef = record.Pod.String()
	}
	for _, step := range record.Steps {
		if step.Pooled == nil || !step.Failed.IsZero() {
			continue
		}
		for _, address := range step.Pooled.Addresses {
			one := ownAddress{Namespace: step.Pooled.Namespace, Network: step.Pooled.Network, Address: address, Allocation: a}
			if !h.has(one) && h.MayLive(record) {
				h.adopt(one)
			}
		}
	}
}

// watch is told of the claim that the watch shows on the node's own object. The watch may only be behind, so Keep reads the Node.
func (h *ownAddresses) watch(seen claim) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if seen.Time.Before(h.written) {
		h.Wake()
	}
}

// renew reports whether the Node has lost the claim, and if so marks it to be written again. It does not rely on the watch,
// which can take a minute to come back after a restore.
func (h *ownAddresses) renew(ctx context.Context) (lost bool, _ error) {
	h.mu.Lock()
	written, pending := h.written, h.published < h.changes
	h.mu.Unlock()
	if written.IsZero() || pending {
		return false, nil
	}
	seen, exists, err := h.claims.refresh(ctx, h.Name)
	h.mu.Lock()
	defer h.mu.Unlock()
	if lost = exists && (seen.Time.Before(written) || seen.Time.After(h.written)); lost {
		h.changes++
	}
	return lost, err
}

// isRefusal covers RBAC, and the codes that admission policies and webhooks deny with by default.
func isRefusal(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)
}

// publishIfAllowed lets pods come and go on a node that has no object, or no right to annotate it. Keep reports the latter.
func (h *ownAddresses) publishIfAllowed(ctx context.Context) error {
	err := h.publish(ctx)
	if isRefusal(err) {
		h.Wake()
	} else if !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// publish returns once the Node has every change that was made before the call.
func (h *ownAddresses) publish(ctx context.Context) error {
	h.mu.Lock()
	needed, published := h.changes, h.published
	h.mu.Unlock()
	if published >= needed {
		return nil
	}
	select {
	case h.writeLock <- struct{}{}:
		defer func() { <-h.writeLock }()
	case <-ctx.Done():
		return cni.TryAgainLater.Errorf("an earlier write of the node's addresses is still under way: %w", ctx.Err())
	}
	if h.published >= needed {
		return nil
	}
	h.mu.Lock()
	all, changes := slices.Clone(h.all), h.changes
	// It must be later than the last agent's too, whatever the clock has done.
	h.written = slices.MaxFunc([]time.Time{time.Now().UTC(), h.written.Add(1),
		h.outdated.Add(1), h.claims.of(h.Name).Time.Add(1)}, time.Time.Compare)
	own := claimOf(all, h.written)
	h.mu.Unlock()
	h.ledger.StoreCache(ownAddressesCache, all)
	h.claims.note(h.Name, own)
	if err := h.claims.client.AnnotateNode(ctx, h.Name, claimAnnotation, string(cni.JSON(own))); err != nil {
		return fmt.Errorf("list the pods' addresses in the annotation %s of node %s: %w", claimAnnotation, h.Name, err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.published = changes
	return nil
}

// repairCache writes the cache again if it has been deleted, unless publish is about to.
func (h *ownAddresses) repairCache() {
	select {
	case h.writeLock <- struct{}{}:
		defer func() { <-h.writeLock }()
		if all := h.list(); len(all) > 0 && !h.ledger.HasCache(ownAddressesCache) {
			h.ledger.StoreCache(ownAddressesCache, all)
		}
	default:
	}
}

func claimOf(all []ownAddress, at time.Time) claim {
	c := claim{Time: at}
	for _, one := range all {
		i := slices.IndexFunc(c.Pools,
			func(p claimedPool) bool { return p.Network == one.Network && p.Range == one.Address.Masked() })
		if i < 0 {
			i, c.Pools = len(c.Pools), append(c.Pools, claimedPool{Network: one.Network, Range: one.Address.Masked()})
		}
		c.Pools[i].Addresses = append(c.Pools[i].Addresses, one.Address.Addr())
	}
	return c
}
