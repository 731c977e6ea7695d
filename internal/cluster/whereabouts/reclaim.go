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

// Reclaim frees the addresses that no node is going to return: those of nodes that have left the cluster, those that
// Whereabouts gave to pods that are gone, and those parked for a StatefulSet that has shrunk or gone. It also deletes the
// reservations that a lost pool has left behind. again says that it is waiting to see whether something stays missing, and so
// must be called in each of the agent's rounds.
func (p *Pools) Reclaim(ctx context.Context) (again bool, _ error) {
	// A reservation is made after its allocation, so they are read before the pools.
	orphans, err := p.reservations(ctx)
	if err != nil && !apierrors.IsNotFound(err) {
		return false, err
	}
	all, malformed, err := p.loadAll(ctx)
	if err != nil {
		return false, err
	}
	seen := p.newExistsCache()
	for _, judged := range all {
		err = errors.Join(err, p.reclaim(ctx, judged, seen))
		for offset, a := range judged.Spec.Allocations {
			if name := objectName(judged.network(), judged.addressAt(offset).String()); orphans[name].Spec.PodRef == a.PodRef {
				delete(orphans, name)
			}
		}
	}
	err = errors.Join(err, malformed)
	claimed := p.claims.reservations()
	for name, orphan := range orphans {
		var gone bool
		if pod := (allocation{PodRef: orphan.Spec.PodRef}).pod(); pod.Name != "" && err == nil {
			gone, err = seen.podGone(ctx, pod)
		}
		if seen.lasts("reservation "+orphan.Metadata.UID, gone && !claimed[name]) {
			err = p.unreserve(ctx, name, func(now reservationSpec) bool { return now == orphan.Spec })
		}
	}
	return seen.timing, err
}

// reclaim frees the unused addresses of one pool. The pool must have been read before its holders are looked up, or a new
// holder could seem to be missing.
func (p *Pools) reclaim(ctx context.Context, judged *pool, seen *existsCache) error {
	for offset := range judged.Spec.Allocations {
		evidence, err := seen.evidence(ctx, judged, offset)
		if evidence != "" {
			err = p.takeBack(ctx, judged, offset, evidence)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// takeBack releases an offset, unless its allocation has changed since it was checked.
func (p *Pools) takeBack(ctx context.Context, judged *pool, offset, evidence string) error {
	a := judged.Spec.Allocations[offset]
	now, err := p.read(ctx, p.store, judged.Metadata.Name)
	if now == nil || now.Spec.Allocations[offset] != a {
		return err
	}
	slog.Info("taking back an address", "address", now.addressAt(offset), "pod", a.PodRef, "evidence", evidence)
	return p.release(ctx, p.store, now, offset, false)
}

// existsCache caches which nodes and pods exist, for one pass over the pools. A pod that is missing is asked about again each
// time.
type existsCache struct {
	*claims
	// left has whether each node has left the cluster.
	left map[string]bool
	pods map[ledger.Pod]bool
	// timing says that something is missing, and has not been for long enough.
	timing bool
}

func (p *Pools) newExistsCache() *existsCache {
	return &existsCache{claims: p.claims, left: map[string]bool{}, pods: map[ledger.Pod]bool{}}
}

// lasts reports whether a thing is missing, and has been at every check for a whole period.
func (c *existsCache) lasts(key string, missing bool) bool {
	if !missing {
		c.absences.end(key)
		return false
	}
	long := c.absences.note(key) >= c.absences.period
	c.timing = c.timing || !long
	return long
}

func (c *existsCache) missing(ctx context.Context, path string, into any) (bool, error) {
	err := c.client.Get(ctx, path, into)
	if apierrors.IsNotFound(err) {
		return true, nil
	}
	return false, err
}

func (c *existsCache) podGone(ctx context.Context, pod ledger.Pod) (gone bool, err error) {
	if !c.pods[pod] {
		gone, err = c.missing(ctx, kube.Path("api/v1", pod.Namespace, "pods", pod.Name), nil)
		c.pods[pod] = !gone && err == nil
	}
	return gone, err
}

// evidence returns the proof that an allocation is unused, if there is any.
func (c *existsCache) evidence(ctx context.Context, p *pool, offset string) (evidence string, err error) {
	a, node := p.Spec.Allocations[offset], p.nodeOf(offset)
	var gone bool
	switch h, known := p.holderOf(offset); {
	case known && a.ID == parked:
		gone, err = c.outOfSet(ctx, a.pod(), h.set)
		evidence = "its StatefulSet has no such pod any more"
	case node != "":
		gone, err = c.hasLeft(ctx, node)
		evidence = fmt.Sprintf("its node, %s, has had no Node and no pod for %v", node, c.absences.period)
	case a.pod().Name != "":
		gone, err = c.abandoned(ctx, p, offset)
		evidence = fmt.Sprintf("Whereabouts gave it to a pod that has been gone for %v, and no node claims it", c.absences.period)
	}
	if !gone || err != nil {
		return "", err
	}
	return evidence, nil
}

func (c *existsCache) outOfSet(ctx context.Context, pod ledger.Pod, name string) (bool, error) {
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

// hasLeft reports whether a node is out of the cluster for good. The pods of a deleted Node run on, at least while they have objects.
func (c *existsCache) hasLeft(ctx context.Context, node string) (bool, error) {
	if left, judged := c.left[node]; judged {
		return left, nil
	}
	_, present, err := c.refresh(ctx, node)
	if err == nil && !present {
		present, err = c.hasPods(ctx, node)
		c.timing = true // Kubernetes soon deletes them.
	}
	c.left[node] = c.lasts(nodeAndPodsKey(node), !present && err == nil)
	return c.left[node], err
}

// abandoned judges an allocation that names no node. A sandbox can outlive its pod's object, and its node then claims the address.
func (c *existsCache) abandoned(ctx context.Context, p *pool, offset string) (bool, error) {
	a := p.Spec.Allocations[offset]
	gone, err := c.podGone(ctx, a.pod())
	if gone {
		for _, node := range c.claimants(p.network(), p.prefixAt(offset)) {
			left, nodeErr := c.hasLeft(ctx, node)
			gone, err = gone && left, cmp.Or(err, nodeErr)
		}
	}
	return c.lasts(fmt.Sprintf("allocation %s %s %s", p.Metadata.Name, offset, a.ID), gone), err
}
