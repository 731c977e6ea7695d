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
	Name   string
	Ledger *ledger.Ledger
	// MayLive is false of an attachment that is proven dead.
	MayLive func(*ledger.Record) bool
	// Wake asks for a call of Keep.
	Wake func()
}

// holding is an address that a sandbox on this node has, with all that it takes to put it back.
type holding struct {
	Namespace  string       `json:"namespace"`
	Network    string       `json:"network,omitempty"`
	Address    netip.Prefix `json:"address"`
	Allocation allocation   `json:"allocation"`
	// Set is a holder's. Foreign says that Whereabouts gave the address out, and so that it has no holder.
	Set     string `json:"set,omitempty"`
	Foreign bool   `json:"foreign,omitempty"`
	// Unreserved says that overlapping ranges are not checked.
	Unreserved bool `json:"unreserved,omitempty"`
}

func (h holding) pool() string { return poolName(h.Network, h.Address.Masked()) }

func (h holding) same(other holding) bool {
	return h.Address == other.Address && h.Network == other.Network && h.Allocation.ID == other.Allocation.ID
}

// departure is an attachment's return to one pool.
type departure struct {
	key  ledger.Key
	pool string
}

func (d departure) of(h holding) bool { return h.Allocation.of(d.key) && h.pool() == d.pool }

// holdingsMemo takes the holdings over a restart of the agent. The ledger has only those that Cleat drew.
const holdingsMemo = "pools"

// holdings is the node's own addresses, and publishes them as its claim.
type holdings struct {
	Node
	claims *claims
	// turn lets one write of the claim be under way, which carries all changes so far.
	turn chan struct{}
	// audits is keyed by the pool's name. Only Keep uses it.
	audits map[string]audit

	mu  sync.Mutex
	all []holding
	// loaded says that all has what the last agent left.
	loaded bool
	// returned has when each recent return began. Its record and its allocation outlast that, and must not bring the holding back.
	returned map[departure]time.Time
	// changes counts those to all, and published those that the Node has.
	changes, published int
	// written is the time of the last claim that this agent sent, and watched that of the one on the Node.
	written, watched time.Time
}

func (h *holdings) list() []holding {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.all)
}

func (h *holdings) has(one holding) bool { return slices.ContainsFunc(h.list(), one.same) }

// add takes note of an address that was just drawn.
func (h *holdings) add(one holding) {
	h.mu.Lock()
	maps.DeleteFunc(h.returned, func(d departure, _ time.Time) bool { return d.of(one) })
	h.mu.Unlock()
	h.adopt(one)
}

// adopt takes note of an address that was found in the ledger or a pool, unless it is on its way back.
func (h *holdings) adopt(one holding) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for d := range h.returned {
		if d.of(one) {
			return
		}
	}
	if at := slices.IndexFunc(h.all, one.same); at < 0 {
		h.all = append(h.all, one)
		h.changes++
	} else if one.Set != "" {
		h.all[at].Set = one.Set // The ledger does not know it.
	}
}

// drop reports whether there was anything to drop.
func (h *holdings) drop(test func(holding) bool) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	before := len(h.all)
	h.all = slices.DeleteFunc(h.all, test)
	h.changes += before - len(h.all)
	return len(h.all) < before
}

// withdraw takes an attachment's addresses out of the claim, and reports whether it had any.
func (h *holdings) withdraw(ctx context.Context, request agentapi.ReturnRequest) (held bool, _ error) {
	if err := h.load(); err != nil {
		return false, err
	}
	for _, subnet := range request.Subnets {
		d := departure{request.Key, poolName(request.Network, subnet)}
		h.mu.Lock()
		h.returned[d] = time.Now()
		h.mu.Unlock()
		held = h.drop(d.of) || held
	}
	return held, h.publishIfAllowed(ctx)
}

// load must come before the first claim, which would otherwise leave out the pods that run already.
func (h *holdings) load() error {
	h.mu.Lock()
	loaded := h.loaded
	h.mu.Unlock()
	if loaded {
		return nil
	}
	var remembered []holding
	h.Ledger.Recall(holdingsMemo, &remembered)
	for _, one := range remembered {
		h.adopt(one)
	}
	_, err := h.readLedger()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.loaded = h.loaded || err == nil
	return err
}

// readLedger adopts the addresses of the living attachments, and returns a test for whether a container may have a record.
func (h *holdings) readLedger() (recorded func(containerID string) bool, _ error) {
	entries, err := h.Ledger.All()
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if entry.Record != nil {
			h.adoptRecord(entry.Record)
		}
	}
	recorded = func(containerID string) bool {
		return slices.ContainsFunc(entries, func(e ledger.Entry) bool { return e.Record == nil || e.Record.ContainerID == containerID })
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.returned, func(d departure, since time.Time) bool {
		return time.Since(since) > 2*returnLimit && !recorded(d.key.ContainerID)
	})
	return recorded, nil
}

func (h *holdings) adoptRecord(record *ledger.Record) {
	a := allocation{ID: record.ContainerID, IfName: record.IfName}
	if record.Pod.Namespace != "" {
		a.PodRef = record.Pod.String()
	}
	for _, step := range record.Steps {
		if step.Pooled == nil || !step.Failed.IsZero() {
			continue
		}
		for _, address := range step.Pooled.Addresses {
			if one := (holding{Namespace: step.Pooled.Namespace, Network: step.Pooled.Network, Address: address, Allocation: a}); !h.has(one) && h.MayLive(record) {
				h.adopt(one)
			}
		}
	}
}

// watch is told of the claim on the node's own object. One that goes back in time shows that the cluster was restored.
func (h *holdings) watch(seen claim) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if seen.Time.Before(h.watched) {
		h.Wake()
	}
	h.watched = seen.Time
}

// renew has the claim written again if the Node has another. With always, even a node that has never had one gets one.
func (h *holdings) renew(always bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if always || !h.watched.Equal(h.written) {
		h.changes++
	}
}

// isRefusal covers RBAC, and the codes that admission policies and webhooks deny with by default.
func isRefusal(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)
}

// publishIfAllowed lets pods come and go on a node that has no object, or no right to annotate it. Keep reports the latter.
func (h *holdings) publishIfAllowed(ctx context.Context) error {
	if err := h.publish(ctx); !apierrors.IsNotFound(err) && !isRefusal(err) {
		return err
	}
	return nil
}

// publish returns once the Node has every change that was made before the call.
func (h *holdings) publish(ctx context.Context) error {
	h.mu.Lock()
	needed, published, first := h.changes, h.published, h.written.IsZero()
	h.mu.Unlock()
	if published >= needed {
		return nil
	}
	select {
	case h.turn <- struct{}{}:
		defer func() { <-h.turn }()
	case <-ctx.Done():
		return cni.TryAgainLater.Errorf("an earlier write of the node's addresses is still under way: %w", ctx.Err())
	}
	if h.published >= needed {
		return nil
	} else if first {
		// The new claim must be later than the last agent's, whatever the clock has done.
		if _, err := h.claims.refresh(ctx, h.Name); err != nil {
			return fmt.Errorf("read node %s: %w", h.Name, err)
		}
	}
	h.mu.Lock()
	all, changes := slices.Clone(h.all), h.changes
	h.written = slices.MaxFunc([]time.Time{time.Now().UTC(), h.written.Add(1), h.claims.of(h.Name).Time.Add(1)}, time.Time.Compare)
	own := claimOf(all, h.written)
	h.mu.Unlock()
	h.Ledger.Remember(holdingsMemo, all)
	h.claims.note(h.Name, own)
	if err := h.claims.client.AnnotateNode(ctx, h.Name, claimAnnotation, string(cni.JSON(own))); err != nil {
		return fmt.Errorf("list the pods' addresses in the annotation %s of node %s: %w", claimAnnotation, h.Name, err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.published = changes
	return nil
}

func claimOf(all []holding, at time.Time) claim {
	c := claim{Time: at}
	for _, one := range all {
		i := slices.IndexFunc(c.Pools, func(p claimedPool) bool { return p.Network == one.Network && p.Range == one.Address.Masked() })
		if i < 0 {
			i, c.Pools = len(c.Pools), append(c.Pools, claimedPool{Network: one.Network, Range: one.Address.Masked()})
		}
		c.Pools[i].Addresses = append(c.Pools[i].Addresses, one.Address.Addr())
	}
	return c
}
