package whereabouts

import (
	"context"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// claimAnnotation holds a Node's claim. It is on a built-in kind, so it outlives the pools and their definition.
const claimAnnotation = "cleat.pool-addresses"

// claim lists the addresses that a node's pods have. An address enters it before its pod gets it, and leaves it
// before the pool frees it. So a claimed address that a pool lacks proves that the pool was lost or rolled back.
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

// claims has the newest claim that was ever seen of each node, which a cluster that is restored from a backup no longer has.
type claims struct {
	client *kube.Client

	mu     sync.Mutex
	byNode map[string]claim
}

func (c *claims) note(node string, seen claim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if seen.Time.After(c.byNode[node].Time) {
		c.byNode[node] = seen
	}
}

func (c *claims) forget(node string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byNode, node)
}

func (c *claims) of(node string) claim {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byNode[node]
}

// refresh reads one node's claim from the API server.
func (c *claims) refresh(ctx context.Context, node string) (exists bool, _ error) {
	text, err := c.client.NodeAnnotation(ctx, node, claimAnnotation)
	if apierrors.IsNotFound(err) {
		c.forget(node)
		return false, nil
	}
	c.note(node, parseClaim(text))
	return err == nil, err
}

// refreshAll reads every node's.
func (c *claims) refreshAll(ctx context.Context) error {
	// A node that is first heard of during the listing may be missing from it.
	c.mu.Lock()
	known := slices.Collect(maps.Keys(c.byNode))
	c.mu.Unlock()
	texts, err := c.client.NodeAnnotations(ctx, claimAnnotation)
	if err != nil {
		return err
	}
	for node, text := range texts {
		c.note(node, parseClaim(text))
	}
	for _, node := range known {
		if _, exists := texts[node]; !exists {
			c.forget(node)
		}
	}
	return nil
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

// has reports whether it lists an address of a pool.
func (c claim) has(p *pool, addr netip.Addr) bool {
	return slices.ContainsFunc(c.Pools, func(claimed claimedPool) bool {
		return claimed.Range == p.Spec.Range.Masked() && slices.Contains(claimed.Addresses, addr) && claimed.Network == p.network()
	})
}

// disowns reports whether a claim proves that its node does not have an offset of a pool.
func (c claim) disowns(p *pool, offset string) bool {
	_, placed := p.Spec.Allocations[offset].standsFor()
	return c.Time.After(placed) && !c.has(p, p.addressAt(offset))
}

// lostBy returns the claimed addresses that a pool could give out, with their nodes.
func (c *claims) lostBy(p *pool) map[netip.Addr]string {
	lost := c.in(p.network(), func(subnet netip.Prefix) bool { return subnet == p.Spec.Range.Masked() })
	maps.DeleteFunc(lost, func(addr netip.Addr, _ string) bool {
		a, taken := p.Spec.Allocations[p.offsetOf(addr)]
		return taken && a.ID != parked
	})
	return lost
}

// cover gives each of those a placeholder, and reports whether there were any.
func (c *claims) cover(p *pool) bool {
	lost := c.lostBy(p)
	for addr, node := range lost {
		p.give(p.offsetOf(addr), placeholder(node, c.of(node).Time), holder{})
	}
	return len(lost) > 0
}

// pools returns those that any node claims addresses in, by name, and without the addresses.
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

// confirm reads again the claims that a pool lacks, since the watch may be behind the return of an address.
func (c *claims) confirm(ctx context.Context, p *pool) error {
	for _, node := range slices.Compact(slices.Sorted(maps.Values(c.lostBy(p)))) {
		if _, err := c.refresh(ctx, node); err != nil {
			return err
		}
	}
	return nil
}
