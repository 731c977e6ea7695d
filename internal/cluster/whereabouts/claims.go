package whereabouts

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/ledger"
)

// claimAnnotation holds a Node's claim. It is on a built-in kind, so it outlives the pools and their definition.
const claimAnnotation = "cleat.pool-addresses"

// claim lists the addresses that a node's pods have. An address enters it before its pod gets it, and leaves it
// before the pool frees it. So a claimed address that a pool lacks proves that the pool was lost or rolled back.
// The converse does not hold: the claim can be lost or rolled back too, so one that lacks an address proves nothing.
type claim struct {
	// Time only grows, and is compared only with the same node's.
	Time  time.Time     `json:"time"`
	Pools []claimedPool `json:"pools,omitempty"`
}

type claimedPool struct {
	Network   string       `json:"network,omitempty"`
	Range     netip.Prefix `json:"range"`
	Addresses []netip.Addr `json:"addresses"`
}

// parseClaim gives the zero claim for a node that has published none.
func parseClaim(text string) (c claim) {
	if json.Unmarshal([]byte(text), &c) != nil {
		return claim{}
	}
	return c
}

// claims has the newest claim that was ever seen of each node. The cluster no longer has that once it is restored from a
// backup, or the Node is deleted. A deleted node's claim is kept while its pods may run.
type claims struct {
	client   *kube.Client
	absences *absences

	mu     sync.Mutex
	byNode map[string]claim
	// unsaved says that byNode differs from the cache.
	unsaved bool
}

// claimsCache keeps the claims across a restart of the agent, which often comes with a restore.
const claimsCache = "pool-claims"

func (c *claims) load(from *ledger.Ledger) {
	var stored map[string]claim
	from.LoadCache(claimsCache, &stored)
	for node, seen := range stored {
		c.note(node, seen)
	}
}

func (c *claims) store(into *ledger.Ledger) {
	c.mu.Lock()
	all, unsaved := maps.Clone(c.byNode), c.unsaved
	c.unsaved = false
	c.mu.Unlock()
	if unsaved || len(all) > 0 && !into.HasCache(claimsCache) {
		into.StoreCache(claimsCache, all)
	}
}

func (c *claims) note(node string, seen claim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if seen.Time.After(c.byNode[node].Time) {
		c.byNode[node], c.unsaved = seen, true
	}
}

// noteNode is told of a Node that exists, and returns the claim that is on it.
func (c *claims) noteNode(node, annotation string) claim {
	c.absences.end(nodeKey(node), nodeAndPodsKey(node))
	seen := parseClaim(annotation)
	c.note(node, seen)
	return seen
}

func (c *claims) forget(node string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byNode, node)
	c.unsaved = true
}

func (c *claims) of(node string) claim {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byNode[node]
}

func (c *claims) nodes() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.byNode))
}

// refresh reads one Node from the API server, and returns the claim that is on it.
func (c *claims) refresh(ctx context.Context, node string) (_ claim, exists bool, _ error) {
	text, err := c.client.NodeAnnotation(ctx, node, claimAnnotation)
	if apierrors.IsNotFound(err) {
		return claim{}, false, c.expire(ctx, node)
	} else if err != nil {
		return claim{}, false, fmt.Errorf("read node %s: %w", node, err)
	}
	return c.noteNode(node, text), true, nil
}

// refreshAll reads every node's claim.
func (c *claims) refreshAll(ctx context.Context) error {
	texts, err := c.client.NodeAnnotations(ctx, claimAnnotation)
	if err != nil {
		return err
	}
	for node, text := range texts {
		c.noteNode(node, text)
	}
	for _, node := range c.nodes() {
		if _, exists := texts[node]; !exists {
			err = cmp.Or(err, c.expire(ctx, node))
		}
	}
	return err
}

// expire forgets the claim of a missing Node, once that has lasted and no pod is left on it.
func (c *claims) expire(ctx context.Context, node string) error {
	if c.of(node).Pools == nil || c.absences.note(nodeKey(node)) < c.absences.period {
		return nil
	}
	occupied, err := c.hasPods(ctx, node)
	if err == nil && !occupied {
		c.forget(node)
	}
	return err
}

// hasPods reports whether any pod is bound to a node. If so, the node no longer counts as missing.
func (c *claims) hasPods(ctx context.Context, node string) (bool, error) {
	occupied, err := c.client.HasPods(ctx, node)
	if occupied {
		c.absences.end(nodeKey(node), nodeAndPodsKey(node))
	}
	return occupied, err
}

// longestKept bounds the memory for claims that expire is never asked about, since they never blocked an allocation.
const longestKept = 24 * time.Hour

// age times the absence of the Nodes that the watch lacks. It sends nothing, since every agent does it.
func (c *claims) age(exists func(node string) bool) {
	for _, node := range c.nodes() {
		if !exists(node) && (c.of(node).Pools == nil || c.absences.note(nodeKey(node)) > c.absences.period+longestKept) {
			c.forget(node)
		}
	}
}

// in returns the node that claims each address, in those of a network's pools whose range passes the test.
func (c *claims) in(network string, test func(netip.Prefix) bool) map[netip.Addr]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	nodes := map[netip.Addr]string{}
	for node, claim := range c.byNode {
		for _, claimed := range claim.Pools {
			if claimed.Network != network || !test(claimed.Range) {
				continue
			}
			for _, addr := range claimed.Addresses {
				if claimed.Range.Contains(addr) {
					nodes[addr] = node
				}
			}
		}
	}
	return nodes
}

// has reports whether it lists an address, which has the length of its pool's range.
func (c claim) has(network string, address netip.Prefix) bool {
	return slices.ContainsFunc(c.Pools, func(claimed claimedPool) bool {
		return claimed.Network == network && claimed.Range == address.Masked() && slices.Contains(claimed.Addresses, address.Addr())
	})
}

// claimants returns the nodes that claim such an address.
func (c *claims) claimants(network string, address netip.Prefix) []string {
	return slices.DeleteFunc(c.nodes(), func(node string) bool { return !c.of(node).has(network, address) })
}

// reservations returns the names of the reservations for the claimed addresses.
func (c *claims) reservations() map[string]bool {
	names := map[string]bool{}
	for _, node := range c.nodes() {
		for _, claimed := range c.of(node).Pools {
			for _, addr := range claimed.Addresses {
				names[objectName(claimed.Network, addr.String())] = true
			}
		}
	}
	return names
}

// lostBy returns the claimed addresses that a pool has lost, and so could give out again, with their nodes.
func (c *claims) lostBy(p *pool) map[netip.Addr]string {
	lost := c.in(p.network(), func(subnet netip.Prefix) bool { return subnet == p.Spec.Range.Masked() })
	maps.DeleteFunc(lost, func(addr netip.Addr, _ string) bool {
		a, taken := p.Spec.Allocations[p.offsetOf(addr)]
		return taken && a.ID != parked
	})
	return lost
}

// addPlaceholders gives a placeholder to each address that the pool has lost, and reports whether there were any.
func (c *claims) addPlaceholders(p *pool) bool {
	lost := c.lostBy(p)
	for addr, node := range lost {
		p.give(p.offsetOf(addr), c.placeholderOf(node), holder{})
	}
	return len(lost) > 0
}

func (c *claims) placeholderOf(node string) allocation { return placeholder(node, c.of(node).Time) }

// pools returns the pools in which any node claims addresses, by name, and without the addresses.
func (c *claims) pools() map[string]claimedPool {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := map[string]claimedPool{}
	for _, claim := range c.byNode {
		for _, claimed := range claim.Pools {
			all[poolName(claimed.Network, claimed.Range)] = claimedPool{Network: claimed.Network, Range: claimed.Range}
		}
	}
	return all
}

// confirm reads again the claims that a pool lacks, since the watch may not yet show that an address was released.
func (c *claims) confirm(ctx context.Context, p *pool) error {
	for _, node := range slices.Compact(slices.Sorted(maps.Values(c.lostBy(p)))) {
		if _, _, err := c.refresh(ctx, node); err != nil {
			return err
		}
	}
	return nil
}
