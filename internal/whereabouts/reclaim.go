package whereabouts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Reclaim frees the addresses that no node is going to return: those of nodes that were deleted, of pods that
// are gone and that Whereabouts served or their node no longer claims, and those parked for a StatefulSet
// that has shrunk or gone. It also deletes the reservations that a lost pool has left behind.
func (p *Pools) Reclaim(ctx context.Context) error {
	// A reservation is made after its allocation, so they are read before the pools.
	orphans, err := p.reservations(ctx)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	names, err := p.poolNames(ctx)
	if apierrors.IsNotFound(err) {
		return nil
	}
	seen := p.newCensus()
	for _, name := range names {
		judged, poolErr := p.reclaim(ctx, name, seen)
		err = errors.Join(err, poolErr)
		for offset, a := range cmp.Or(judged, new(pool)).Spec.Allocations {
			if name := objectName(judged.network(), judged.addressAt(offset).String()); orphans[name].Spec.PodRef == a.PodRef {
				delete(orphans, name)
			}
		}
	}
	for name, orphan := range orphans {
		var gone bool
		if pod := (allocation{PodRef: orphan.Spec.PodRef}).pod(); pod.Name != "" && err == nil {
			gone, err = seen.podGone(ctx, pod)
		}
		if gone {
			err = p.unreserve(ctx, name, func(now reservationSpec) bool { return now == orphan.Spec })
		}
	}
	return err
}

// reclaim returns the pool as it was before, or nil if there is none.
func (p *Pools) reclaim(ctx context.Context, name string, seen *census) (*pool, error) {
	// The pool is read before its holders are looked for, so a holder that is missing is gone.
	judged, err := p.load(ctx, name)
	if judged == nil {
		return nil, err
	}
	for offset, a := range judged.Spec.Allocations {
		evidence, err := seen.evidence(ctx, judged, offset)
		if err != nil {
			return nil, err
		} else if evidence == "" {
			continue
		}
		now, err := p.read(ctx, p.store, name)
		if now != nil && now.Spec.Allocations[offset] == a {
			slog.Info("taking back an address", "address", now.addressAt(offset), "pod", a.PodRef, "evidence", evidence)
			err = p.release(ctx, p.store, now, offset, false)
		}
		if err != nil {
			return nil, err
		}
	}
	return judged, nil
}

// census remembers the nodes and pods that exist. An absence is always asked about afresh.
type census struct {
	*claims
	nodes map[string]bool
	pods  map[ledger.Pod]bool
}

func (p *Pools) newCensus() *census {
	return &census{p.claims, map[string]bool{}, map[ledger.Pod]bool{}}
}

func (c *census) missing(ctx context.Context, path string, into any) (bool, error) {
	err := c.client.Get(ctx, path, into)
	if apierrors.IsNotFound(err) {
		return true, nil
	}
	return false, err
}

func (c *census) podGone(ctx context.Context, pod ledger.Pod) (gone bool, err error) {
	if !c.pods[pod] {
		gone, err = c.missing(ctx, kube.Path("api/v1", pod.Namespace, "pods", pod.Name), nil)
		c.pods[pod] = !gone && err == nil
	}
	return gone, err
}

// evidence returns the proof that nobody has use for an allocation, if there is any.
func (c *census) evidence(ctx context.Context, p *pool, offset string) (evidence string, err error) {
	a, node := p.Spec.Allocations[offset], p.nodeOf(offset)
	var gone bool
	switch h, known := p.holderOf(offset); {
	case known && a.ID == parked:
		gone, err = c.outOfSet(ctx, a.pod(), h.set)
		evidence = "its StatefulSet has no such pod any more"
	case node != "":
		return c.nodeEvidence(ctx, node, p, offset)
	case a.pod().Name != "":
		gone, err = c.podGone(ctx, a.pod())
		evidence = "Whereabouts gave it to a pod that is gone"
	}
	if !gone || err != nil {
		return "", err
	}
	return evidence, nil
}

func (c *census) outOfSet(ctx context.Context, pod ledger.Pod, name string) (bool, error) {
	var set struct {
		Spec struct {
			Replicas int
			Ordinals struct{ Start int }
		}
	}
	gone, err := c.missing(ctx, kube.Path("apis/apps/v1", pod.Namespace, "statefulsets", name), &set)
	ordinal, _ := strconv.Atoi(pod.Name[strings.LastIndexByte(pod.Name, '-')+1:])
	return gone || ordinal < set.Spec.Ordinals.Start || ordinal >= set.Spec.Ordinals.Start+set.Spec.Replicas, err
}

func (c *census) nodeEvidence(ctx context.Context, node string, p *pool, offset string) (_ string, err error) {
	if !c.nodes[node] {
		if c.nodes[node], err = c.refresh(ctx, node); err != nil {
			return "", err
		} else if !c.nodes[node] {
			return fmt.Sprintf("its node, %s, was deleted", node), nil
		}
	}
	switch a := p.Spec.Allocations[offset]; {
	case !c.of(node).disowns(p, offset):
	case strings.HasPrefix(a.ID, placeholderPrefix):
		return fmt.Sprintf("node %s no longer claims it", node), nil
	case a.pod().Name != "":
		if gone, err := c.podGone(ctx, a.pod()); !gone {
			return "", err
		}
		return fmt.Sprintf("node %s does not claim it, and its pod is gone", node), nil
	}
	return "", nil
}
