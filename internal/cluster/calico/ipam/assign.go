package ipam

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/selector"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Assign gives a container its addresses. After an error, the caller must call Release.
func (a *Allocator) Assign(ctx context.Context, request agentapi.AssignRequest) (assigned []netip.Addr, _ error) {
	id := request.Key.Handle()
	if len(validation.IsDNS1123Subdomain(strings.ToLower(id))) > 0 {
		return nil, cni.InvalidConfig.Errorf("%.300q, the network's name and the container's ID, cannot name an IPAMHandle; "+
			"use only letters, digits, '-' and '.', and at most 253 in all", id)
	}
	err := a.locked(ctx, func() error {
		pools, err := a.poolsFor(ctx, request)
		if cni.CodeOf(err) == cni.TryAgainLater { // The pool may be newer than the view.
			if err = a.listPools(ctx); err == nil {
				pools, err = a.poolsFor(ctx, request)
			}
		}
		if err != nil {
			return err
		}
		to, h := containerOwner(request.Key, request.Pod, a.Node, a.Now()), a.handle(id)
		h.known = true // Nearly every handle is new, and creating it shows if it is not.
		for _, family := range kernel.Families {
			addr := *request.Fixed.Of(family)
			if addr.IsValid() {
				err = a.assignFixed(ctx, addr, to, h)
			} else if len(*pools.Of(family)) > 0 {
				addr, err = (&search{Allocator: a, pools: *pools.Of(family), owner: to, handle: h}).find(ctx)
			}
			if err != nil {
				return err
			} else if addr.IsValid() {
				assigned = append(assigned, addr)
			}
		}
		return nil
	})
	return assigned, err
}

func (a *Allocator) listPools(ctx context.Context) error {
	var list struct{ Items []calico.Object[calico.Pool] }
	if err := a.API.Get(ctx, calico.Path("ippools", ""), &list); err != nil {
		return fmt.Errorf("list the IPPools: %w", err)
	}
	a.view.Pools = list.Items
	return nil
}

// poolsFor returns the pools of each family in which a container gets an address that is not fixed.
func (a *Allocator) poolsFor(ctx context.Context, request agentapi.AssignRequest) (pools kernel.PerFamily[[]calico.Pool], err error) {
	found := false
	for _, family := range kernel.Families {
		wanted, names, fixed := slices.Contains(request.Families, family), *request.Pools.Of(family), *request.Fixed.Of(family)
		switch {
		case fixed.IsValid():
			err = a.view.validateFixed(fixed)
		case !wanted && len(request.Families) > 0:
			continue
		case len(names) > 0:
			*pools.Of(family), err = a.view.namedPools(names, family)
		default:
			if *pools.Of(family), err = a.automaticPools(ctx, request.Pod, family); err == nil && wanted && len(*pools.Of(family)) == 0 {
				err = a.errNoPool(family.String() + " ")
			}
		}
		if err != nil {
			return pools, err
		}
		found = found || fixed.IsValid() || len(*pools.Of(family)) > 0
	}
	if !found {
		return pools, a.errNoPool("")
	}
	return pools, nil
}

func (a *Allocator) errNoPool(family string) error {
	return cni.TryAgainLater.Errorf("no %sIPPool is enabled, automatic and for workloads, and selects node %s and the pod's namespace; "+
		"create one, or name a pool in the pod's annotations", family, a.Node)
}

func (a *Allocator) automaticPools(ctx context.Context, pod ledger.Pod, family kernel.Family) ([]calico.Pool, error) {
	node := a.view.Nodes[a.Node]
	if node == nil {
		return nil, cni.TryAgainLater.Errorf("the cluster has no Node %s, whose labels choose the IPPools", a.Node)
	}
	pools := slices.DeleteFunc(a.view.poolsOfNode(node, family, calico.Workload), func(pool calico.Pool) bool { return pool.Manual })
	var namespace struct {
		Metadata struct{ Labels map[string]string }
	}
	if pod.Namespace != "" && slices.ContainsFunc(pools, func(pool calico.Pool) bool {
		return pool.NamespaceSelector.String() != (selector.Selector{}).String()
	}) {
		if err := a.API.Get(ctx, kube.Path("api/v1", "", "namespaces", pod.Namespace), &namespace); err != nil {
			return nil, fmt.Errorf("read the namespace %s, whose labels choose the IPPools: %w", pod.Namespace, err)
		}
	}
	return slices.DeleteFunc(pools, func(pool calico.Pool) bool {
		return !pool.NamespaceSelector.Matches(namespace.Metadata.Labels)
	}), nil
}

func (v *View) validateFixed(addr netip.Addr) error {
	pool, found := calico.PoolOf(v.Pools, kernel.SingleIP(addr))
	if !found {
		return cni.TryAgainLater.Errorf("%s is in no IPPool; create one, or ask for another address", addr)
	} else if why := refusal(pool, calico.Workload); why != "" {
		return cni.TryAgainLater.Errorf("%s is in the IPPool %s, which %s; change it, or ask for another address",
			addr, pool.Meta.Name, why)
	}
	for name, node := range v.Nodes {
		if node.Address.Of(kernel.FamilyOf(addr)).Addr() == addr || slices.Contains(node.Addresses, addr) {
			return cni.NoAddress.Errorf("%s %w: node %s has it; ask for another address", addr, errTaken, name)
		}
	}
	cidr := v.blockFor(addr)
	if part, avoided := overlapping(v.offLimits(pool.Spec), cidr); avoided &&
		!slices.ContainsFunc(v.Blocks, func(b calico.Object[calico.Block]) bool { return b.Spec.CIDR == cidr }) {
		return cni.NoAddress.Errorf("%s needs a new block %s, which would overlap %s of the nodes' network or of another IPPool; "+
			"ask for another address", addr, cidr, part)
	}
	return nil
}

// assignFixed ignores reservations, which exist to keep addresses for this.
func (a *Allocator) assignFixed(ctx context.Context, addr netip.Addr, to owner, h *handleEditor) error {
	if err := a.freeFromEarlierSandbox(ctx, addr, to); err != nil {
		return err
	} else if holder, held := a.held[addr]; held && !holder.is(to) {
		return cni.NoAddress.Errorf("%s %w: %s has it", addr, errTaken, holder)
	} else if !held && a.Host.Routes(addr) {
		return cni.NoAddress.Errorf("%s %w: a container on this node has it", addr, errTaken)
	}
	forbidden := false
	err := a.takeFixed(ctx, addr, to, h, func(b *block, found *attribute) bool {
		forbidden = a.view.Config.StrictAffinity && !b.belongsTo(a.Node)
		return found == nil && !forbidden
	})
	if forbidden && errors.Is(err, errTaken) {
		return cni.TryAgainLater.Errorf("%s is in a block that is not this node's, and strictAffinity forbids borrowing", addr)
	}
	return err
}

// freeFromEarlierSandbox frees an address that a pod's dead sandbox has left with no record, as after a power cut. Reclaim
// never would, since the pod's object names that sandbox until a new one has the address.
func (a *Allocator) freeFromEarlierSandbox(ctx context.Context, addr netip.Addr, to owner) error {
	holder := a.held[addr]
	if !holder.isContainer() || to.pod().Name == "" || holder.pod() != to.pod() || holder.handle() == to.handle() || a.Host.Routes(addr) {
		return nil
	}
	records, err := a.Host.Records()
	if err != nil {
		return fmt.Errorf("look for the record of %s: %w", holder, err)
	}
	if slices.ContainsFunc(records, func(r *ledger.Record) bool { return r.Handle() == holder.handle() || r.Has(addr) }) ||
		a.Host.Scan()(addr) {
		return nil
	}
	if err = a.freeLeaked(ctx, a.blockFor(addr), addr, holder); err == nil {
		delete(a.held, addr)
	}
	return err
}

var errTaken = errors.New("is taken")

func ifFree(_ *block, found *attribute) bool { return found == nil }

// takeFixed makes sure that an owner has an address, and claims its block if that is missing. Unless the owner has it
// already, may decides. It is given the address's attribute, or nil if that is free.
func (a *Allocator) takeFixed(ctx context.Context, addr netip.Addr, to owner, h *handleEditor, may func(*block, *attribute) bool) error {
	cidr := a.blockFor(addr)
	if !cidr.IsValid() {
		return fmt.Errorf("%s is in no IPPool; create one that has it", addr)
	}
	for ctx.Err() == nil {
		var found *attribute
		got, err := a.take(ctx, cidr, to, h, func(b *block) netip.Addr {
			if found = b.attributeOf(addr); found != nil && found.is(to) || may(b, found) {
				return addr
			}
			return netip.Addr{}
		})
		switch {
		case got.IsValid() || err != nil:
			return err
		case a.blocks[cidr] == nil:
			if _, err := a.claim(ctx, cidr); err != nil {
				return err
			}
		case found == nil || found.ReleasedAt != nil:
			return cni.NoAddress.Errorf("%s %w: it was released a moment ago, and the IPAMConfig has it cool down", addr, errTaken)
		default:
			return cni.NoAddress.Errorf("%s %w: %s has it", addr, errTaken, found.owner)
		}
	}
	return ctx.Err()
}

// blockFor is View.blockFor, and also knows the blocks that are newer than the view.
func (a *Allocator) blockFor(addr netip.Addr) netip.Prefix {
	for cidr := range a.blocks {
		if cidr.Contains(addr) {
			return cidr
		}
	}
	return a.view.blockFor(addr)
}

// Release frees an attachment's addresses, whether Cleat or Calico has assigned them.
func (a *Allocator) Release(ctx context.Context, request agentapi.ReleaseRequest) error {
	return a.locked(ctx, func() error {
		return a.release(ctx, request.Key.Handle(), request.Addresses, func(addr netip.Addr, o owner) bool {
			return slices.Contains(request.Addresses, kernel.SingleIP(addr)) ||
				(o.ifName() == "" || o.ifName() == request.Key.IfName) && !a.Host.Routes(addr)
		})
	})
}

// release frees those of a handle's addresses that pass a test. Even if the handle's object is gone, it finds
// those that the node holds or the caller knows of.
func (a *Allocator) release(ctx context.Context, id string, known []netip.Prefix, test func(netip.Addr, owner) bool) error {
	h, blocks := a.handle(id), map[netip.Prefix]bool{}
	if err := retry(ctx, func() error { return h.load(ctx) }); err != nil {
		return err
	} else if h.object != nil {
		for cidr := range h.object.spec.Blocks {
			blocks[cidr] = true
		}
	}
	for _, address := range known {
		blocks[a.blockFor(address.Addr())] = true
	}
	released := func(addr netip.Addr, o owner) bool { return o.handle() == id && test(addr, o) }
	for addr, o := range a.held {
		if released(addr, o) {
			blocks[a.blockFor(addr)] = true
		}
	}
	delete(blocks, netip.Prefix{})
	for _, cidr := range slices.SortedFunc(maps.Keys(blocks), netip.Prefix.Compare) {
		if err := a.free(ctx, cidr, h, test); err != nil {
			return err
		}
	}
	maps.DeleteFunc(a.held, released)
	return nil
}

// Assignments lists the addresses of this node's containers on a network.
func (a *Allocator) Assignments(ctx context.Context, network string) (all []agentapi.Assignment, _ error) {
	err := a.locked(ctx, func() error {
		if err := a.readOwnBlocks(ctx, true); err != nil {
			return err
		}
		for addr, o := range a.held {
			// An ID with a dot could be that of a container on a network with a longer name.
			if id, found := strings.CutPrefix(o.handle(), network+"."); found && o.isContainer() && !strings.Contains(id, ".") {
				key := ledger.Key{Network: network, ContainerID: id, IfName: o.ifName()}
				all = append(all, agentapi.Assignment{Key: key, Pod: o.pod(), Address: addr, Since: o.since()})
			}
		}
		return nil
	})
	return all, err
}
