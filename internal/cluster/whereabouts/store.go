package whereabouts

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
)

// store is the objects in one namespace.
type store struct {
	client    *kube.Client
	namespace string
}

const poolsResource, reservationsResource = "ippools", "overlappingrangeipreservations"

func (s store) path(resource, name string) string {
	return kube.Path("apis/"+group, s.namespace, resource, name)
}

func (s store) create(ctx context.Context, resource, kind, name string, spec any) error {
	err := s.client.Create(ctx, s.path(resource, ""), cni.Object{
		"apiVersion": cni.JSON(group), "kind": cni.JSON(kind), "metadata": cni.JSON(kube.Meta{Name: name}), "spec": cni.JSON(spec),
	})
	if apierrors.IsNotFound(err) {
		return cni.TryAgainLater.Errorf("the cluster lacks the namespace %s or the definition of %s; apply Cleat's deploy/crds.yaml: %w", s.namespace, kind, err)
	}
	return err
}

// load returns nil if there is no such pool.
func (s store) load(ctx context.Context, name string) (*pool, error) {
	var text json.RawMessage
	if err := s.client.Get(ctx, s.path(poolsResource, name), &text); apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the IPPool %s: %w", name, err)
	}
	return parsePool(text)
}

func parsePool(text json.RawMessage) (*pool, error) {
	p := new(pool)
	p.Metadata.Annotations, p.Spec.Allocations = map[string]string{}, map[string]allocation{}
	if err := json.Unmarshal(text, p); err != nil {
		return nil, fmt.Errorf("read the IPPool %s: %w", p.Metadata.Name, err)
	}
	p.stored, p.checked = maps.Clone(p.Spec.Allocations), p.Metadata.Annotations[checkedKey] == p.checkedAt(p.Metadata.Generation)
	return p, nil
}

// loadAll returns the pools that can be read, and what is wrong with the others. A cluster without the kind has none.
func (s store) loadAll(ctx context.Context) (all []*pool, malformed, _ error) {
	var list struct{ Items []json.RawMessage }
	if err := s.client.Get(ctx, s.path(poolsResource, ""), &list); err != nil && !apierrors.IsNotFound(err) {
		return nil, nil, fmt.Errorf("list the IPPools: %w", err)
	}
	for _, text := range list.Items {
		p, err := parsePool(text)
		if malformed = errors.Join(malformed, err); err == nil {
			all = append(all, p)
		}
	}
	return all, malformed, nil
}

// createPool succeeds too if another node was first.
func (s store) createPool(ctx context.Context, name string, subnet netip.Prefix) error {
	var empty pool
	empty.Spec.Range, empty.Spec.Allocations = subnet, map[string]allocation{}
	if err := s.create(ctx, poolsResource, "IPPool", name, empty.Spec); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

// save writes what was changed in p, unless the pool has changed since it was read.
func (s store) save(ctx context.Context, p *pool) error {
	if len(p.changed) == 0 {
		return nil
	}
	// In a merge patch, null removes a key.
	allocations, annotations := map[string]*allocation{}, map[string]*string{}
	for _, offset := range p.changed {
		allocations[offset], annotations[holderKey(offset)] = nil, nil
		if a, taken := p.Spec.Allocations[offset]; taken {
			allocations[offset] = &a
		}
		if text, known := p.Metadata.Annotations[holderKey(offset)]; known {
			annotations[holderKey(offset)] = &text
		}
	}
	if text, known := p.Metadata.Annotations[spansKey]; known {
		annotations[spansKey] = &text
	}
	// The server counts a generation only if the spec differs.
	generation := p.Metadata.Generation
	if !maps.Equal(p.stored, p.Spec.Allocations) {
		generation++
	}
	if annotations[checkedKey] = nil; p.checked {
		annotations[checkedKey] = new(p.checkedAt(generation))
	}
	change := map[string]cni.Object{
		"metadata": {"resourceVersion": cni.JSON(p.Metadata.ResourceVersion), "annotations": cni.JSON(annotations)},
		"spec":     {"allocations": cni.JSON(allocations)},
	}
	if err := s.client.Patch(ctx, s.path(poolsResource, p.Metadata.Name), change, nil); err != nil {
		return fmt.Errorf("write the IPPool %s: %w", p.Metadata.Name, err)
	}
	return nil
}

// reservation keeps an address from pools that overlap. It is made after the allocation and removed before, so every
// reservation has an allocation.
type reservation struct {
	Metadata kube.Meta
	Spec     reservationSpec
}

type reservationSpec struct {
	ContainerID string `json:"containerid"`
	PodRef      string `json:"podref"`
	IfName      string `json:"ifname,omitempty"`
}

// of reports whether the reservation belongs to an allocation. The container's ID must match, unless the allocation can pass
// from one sandbox of a pod to the next, as sticky ones and Whereabouts' own do.
func (r reservationSpec) of(a allocation, exact bool) bool {
	return r.PodRef == a.PodRef && (r.IfName == "" || r.IfName == a.IfName) && (!exact && a.PodRef != "" || r.ContainerID == a.ID)
}

// reserve reports whether the address is now the allocation's alone.
func (s store) reserve(ctx context.Context, name string, a allocation, exact bool) (bool, error) {
	err := s.create(ctx, reservationsResource, "OverlappingRangeIPReservation", name, reservationSpec{a.ID, a.PodRef, a.IfName})
	if !apierrors.IsAlreadyExists(err) {
		return err == nil, err
	}
	var found reservation
	if err := s.client.Get(ctx, s.path(reservationsResource, name), &found); apierrors.IsNotFound(err) {
		return s.reserve(ctx, name, a, exact)
	} else if err != nil {
		return false, err
	}
	return found.Spec.of(a, exact), nil
}

// unreserve deletes a reservation if it passes the test.
func (s store) unreserve(ctx context.Context, name string, test func(reservationSpec) bool) error {
	var found reservation
	err := s.client.Get(ctx, s.path(reservationsResource, name), &found)
	if err == nil && test(found.Spec) {
		err = s.client.Delete(ctx, s.path(reservationsResource, name), found.Metadata.UID)
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// reservations returns all reservations, by name.
func (s store) reservations(ctx context.Context) (map[string]reservation, error) {
	var list struct{ Items []reservation }
	err := s.client.Get(ctx, s.path(reservationsResource, ""), &list)
	all := map[string]reservation{}
	for _, item := range list.Items {
		all[item.Metadata.Name] = item
	}
	return all, err
}
