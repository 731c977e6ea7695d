package ipam

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// reclaiming is one call of Reclaim.
type reclaiming struct {
	*Allocator
	// unused will replace unusedSince.
	unused map[string]time.Time
}

// Reclaim does a thorough Repair, and then frees what has stayed unused for the grace period: this node's leaked
// addresses and empty blocks, and all that deleted nodes have left. Only a node judges its own containers, since it alone
// can see whether they run.
func (a *Allocator) Reclaim(ctx context.Context) error {
	r := &reclaiming{Allocator: a, unused: map[string]time.Time{}}
	var deleted []string
	err := a.locked(ctx, func() error {
		defer func() { a.unusedSince = r.unused }()
		recorded, err := a.recorded()
		if err != nil {
			return err
		}
		// A record may have been put back since the agent started. One whose link is gone may just have been released.
		for addr, o := range recorded {
			if _, held := a.held[addr]; !held && a.Host.Routes(addr) {
				a.held[addr] = o
			}
		}
		if err = a.repair(ctx, true); err != nil && !errors.Is(err, errMalformed) && !errors.Is(err, errTaken) {
			return err
		}
		deleted = r.deletedNodes()
		return errors.Join(err, r.leakedAddresses(ctx, recorded), r.emptyBlocks(ctx))
	})
	// Pods get their turn between the nodes, of which there can be hundreds.
	for _, node := range deleted {
		err = errors.Join(err, a.locked(ctx, func() error { return a.reclaimNode(ctx, node) }))
	}
	return err
}

// due notes that a thing is unused, and reports whether it has been so for a period. The next period starts then.
func (r *reclaiming) due(thing string, period time.Duration) bool {
	since, known := r.unusedSince[thing]
	if !known {
		since = r.Now()
	} else if r.Now().Sub(since) >= period {
		return true
	}
	r.unused[thing] = since
	return false
}

// leakedAddresses frees those that the ledger, the kernel and the pod's object all disown.
func (r *reclaiming) leakedAddresses(ctx context.Context, recorded map[netip.Addr]owner) (err error) {
	scan := sync.OnceValue(r.Host.Scan)
	for _, addr := range slices.SortedFunc(maps.Keys(r.held), netip.Addr.Compare) {
		o := r.held[addr]
		if _, known := recorded[addr]; known || !o.isContainer() || r.Host.Routes(addr) || scan()(addr) ||
			!r.due(addr.String()+" of "+o.handle(), r.Grace) {
			continue
		}
		claimed, failure := r.podMayHave(ctx, addr, o)
		if failure == nil && !claimed {
			if failure = r.freeLeaked(ctx, r.blockFor(addr), addr, o); failure == nil {
				delete(r.held, addr)
			}
		}
		err = errors.Join(err, failure)
	}
	return err
}

// podMayHave reports whether a pod's object leaves it possible that the pod has an address which the host cannot see.
func (a *Allocator) podMayHave(ctx context.Context, addr netip.Addr, o owner) (bool, error) {
	var pod struct {
		Metadata struct{ Annotations map[string]string }
		Spec     struct{ NodeName string }
		Status   struct {
			Phase  string
			PodIPs []struct{ IP string }
		}
	}
	if o.pod().Name == "" {
		return false, nil
	} else if err := a.API.Get(ctx, kube.Path("api/v1", o.pod().Namespace, "pods", o.pod().Name), &pod); apierrors.IsNotFound(err) {
		return false, nil
	} else if err != nil {
		return true, fmt.Errorf("look up %s: %w", o, err)
	} else if pod.Spec.NodeName != a.Node || pod.Status.Phase == "Succeeded" || pod.Status.Phase == "Failed" {
		return false, nil
	} else if sandbox := pod.Metadata.Annotations["cni.projectcalico.org/containerID"]; sandbox != "" {
		return strings.HasSuffix(o.handle(), "."+sandbox), nil
	}
	return o.ifName() != "" && o.ifName() != firstInterface || len(pod.Status.PodIPs) == 0 ||
		slices.Contains(pod.Status.PodIPs, struct{ IP string }{addr.String()}), nil
}

// freeLeaked frees an address unless it has changed hands.
func (a *Allocator) freeLeaked(ctx context.Context, cidr netip.Prefix, addr netip.Addr, o owner) error {
	if !cidr.IsValid() {
		return nil
	}
	err := a.free(ctx, cidr, a.handle(o.handle()), func(found netip.Addr, now owner) bool {
		return found == addr && now.is(o) && now.node() == o.node()
	})
	if err == nil {
		slog.Info("freed an address that nothing uses", "address", addr, "owner", o.String())
	}
	return err
}

// emptyBlocks gives up the node's empty blocks, except one of each family that its next pod could use. It also stores
// the end of cooldowns.
func (r *reclaiming) emptyBlocks(ctx context.Context) (err error) {
	var empty []netip.Prefix
	var usable kernel.PerFamily[int]
	for _, cidr := range slices.SortedFunc(maps.Keys(r.blocks), netip.Prefix.Compare) {
		b := r.copyOf(r.blocks[cidr])
		if !b.spec.belongsTo(r.Node) {
			continue
		} else if b.spec.empty() && r.view.Config.claimsBlocks() {
			empty = append(empty, cidr)
		}
		if r.isUsable(cidr) {
			*usable.Of(kernel.FamilyOf(cidr.Addr()))++
		}
		if len(b.spec.Unallocated) != len(r.blocks[cidr].spec.Unallocated) {
			err = errors.Join(err, r.edit(ctx, cidr, func(*block) (bool, error) { return true, nil }))
		}
	}
	for _, cidr := range empty {
		left := usable.Of(kernel.FamilyOf(cidr.Addr()))
		if r.isUsable(cidr) && *left == 1 || r.holdsIn(cidr) || !r.due(cidr.String(), r.Grace) {
			continue
		} else if r.isUsable(cidr) {
			*left--
		}
		err = errors.Join(err, r.giveUp(ctx, r.Node, cidr, (*block).empty))
	}
	return err
}

func (a *Allocator) isUsable(cidr netip.Prefix) bool {
	node := a.view.Nodes[a.Node]
	return node != nil && kernel.Covers(rangesOf(a.view.poolsOfNode(node, kernel.FamilyOf(cidr.Addr()), calico.Workload)), cidr)
}

func (a *Allocator) holdsIn(cidr netip.Prefix) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(a.held)), cidr.Contains)
}

// deletedNodes returns the nodes that blocks or affinities name, and that have had no Node for long enough. Every agent
// looks for them. Each waits for another time, so that in most cases the first has finished before the second starts.
func (r *reclaiming) deletedNodes() (due []string) {
	named := map[string]bool{}
	for _, b := range r.view.Blocks {
		named[b.Spec.Node] = true
		for _, one := range b.Spec.Borrowed {
			named[one.Node] = true
		}
	}
	for _, one := range r.view.Affinities {
		named[one.Spec.Node] = named[one.Spec.Node] || isOfHost(one)
	}
	for node, isHost := range named {
		if !isHost || node == "" || node == r.Node || r.view.Nodes[node] != nil {
			continue
		}
		hash := fnv.New64()
		hash.Write([]byte(r.Node + " " + node))
		if r.due("node "+node, r.Grace+time.Duration(hash.Sum64()%uint64(r.Grace))) {
			due = append(due, node)
		}
	}
	slices.Sort(due)
	return due
}

// reclaimNode frees the addresses and blocks of a node, if the server has neither its Node nor any of its pods.
func (a *Allocator) reclaimNode(ctx context.Context, node string) error {
	blocks := map[netip.Prefix]bool{}
	for cidr := range a.view.affinitiesOf(node) {
		blocks[cidr] = true
	}
	for _, b := range a.view.blocksOf(node) {
		blocks[b.Spec.CIDR] = true
	}
	if len(blocks) == 0 {
		return nil
	} else if gone, err := a.isGone(ctx, node); !gone {
		return err
	} else if hasPods, err := a.API.HasPods(ctx, node); hasPods || err != nil {
		return err
	}
	for _, cidr := range slices.SortedFunc(maps.Keys(blocks), netip.Prefix.Compare) {
		if err := a.reclaimBlock(ctx, node, cidr); err != nil {
			return fmt.Errorf("free what the deleted node %s has left: %w", node, err)
		}
	}
	return nil
}

func (a *Allocator) isGone(ctx context.Context, node string) (bool, error) {
	err := a.API.Get(ctx, kube.Path("api/v1", "", "nodes", node), nil)
	if apierrors.IsNotFound(err) {
		return true, nil
	}
	return false, err
}

// reclaimBlock leaves the addresses that are neither a container's nor a tunnel's, since nothing says when they end.
func (a *Allocator) reclaimBlock(ctx context.Context, node string, cidr netip.Prefix) error {
	b, err := a.read(ctx, cidr)
	if err != nil {
		return err
	}
	// The Node can register again at any time. If it is missing now, the block as it was read has none of its new pods.
	if gone, err := a.isGone(ctx, node); !gone {
		return err
	} else if b != nil {
		for addr, o := range b.spec.owners() {
			if o.node() != node || !o.isContainer() && !o.isTunnel() {
				continue
			} else if err := a.freeLeaked(ctx, cidr, addr, o); err != nil {
				return err
			}
		}
	}
	return a.giveUp(ctx, node, cidr, func(*block) bool { return true })
}
