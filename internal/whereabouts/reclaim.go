package whereabouts

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// Reclaim frees the addresses that no node is going to return: those of nodes
// that were deleted, of pods that Whereabouts served and that are gone, and those
// parked for a StatefulSet that has shrunk or gone.
func (p *Pools) Reclaim(ctx context.Context) error { return p.reclaimAll(ctx, new(census).evidence) }

// ReclaimLost frees the addresses that a node drew and has no record of, as after
// the loss of its disk, once their pods are gone. waiting says that some are not yet.
func (p *Pools) ReclaimLost(ctx context.Context, node string, recorded func(containerID string) bool) (waiting bool, _ error) {
	seen := new(census)
	err := p.reclaimAll(ctx, func(ctx context.Context, client *kube.Client, in *pool, offset string) (string, error) {
		a := in.Spec.Allocations[offset]
		namespace, pod, isPod := strings.Cut(a.PodRef, "/")
		if h, known := in.holderOf(offset); !known || h.node != node || a.ID == parked || !isPod || recorded(a.ID) {
			return "", nil
		}
		if gone, err := seen.missing(ctx, client, kube.Path("api/v1", namespace, "pods", pod), nil); !gone {
			waiting = true
			return "", err
		}
		return "its node has no record of it, and its pod is gone", nil
	})
	return waiting, err
}

// judge returns the proof that nobody has use for an allocation, if there is any.
type judge func(ctx context.Context, client *kube.Client, in *pool, offset string) (string, error)

func (p *Pools) reclaimAll(ctx context.Context, judge judge) error {
	var list struct {
		Items []struct{ Metadata kube.Meta }
	}
	err := p.client.Get(ctx, p.path(poolsResource, ""), &list)
	if apierrors.IsNotFound(err) {
		return nil
	}
	for _, item := range list.Items {
		err = errors.Join(err, p.reclaim(ctx, item.Metadata.Name, judge))
	}
	return err
}

func (p *Pools) reclaim(ctx context.Context, name string, judge judge) error {
	// The pool is read before its holders are looked for, so a holder that is missing is gone.
	judged, err := p.load(ctx, name)
	if judged == nil {
		return err
	}
	for offset, a := range judged.Spec.Allocations {
		evidence, err := judge(ctx, p.client, judged, offset)
		if err != nil {
			return err
		} else if evidence == "" {
			continue
		}
		now, err := p.read(ctx, p.store, name)
		if now != nil && now.Spec.Allocations[offset] == a {
			slog.Info("taking back an address", "address", now.addressAt(offset), "pod", a.PodRef, "evidence", evidence)
			err = p.release(ctx, p.store, now, offset, a.ID != parked)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// census remembers the objects that exist. An absence is always asked about afresh.
type census struct{ exists map[string]bool }

func (c *census) missing(ctx context.Context, client *kube.Client, path string, into any) (bool, error) {
	if c.exists[path] && into == nil {
		return false, nil
	}
	err := client.Get(ctx, path, into)
	if apierrors.IsNotFound(err) {
		return true, nil
	} else if c.exists == nil {
		c.exists = map[string]bool{}
	}
	c.exists[path] = err == nil
	return false, err
}

// evidence is the judge for the whole cluster.
func (c *census) evidence(ctx context.Context, client *kube.Client, p *pool, offset string) (string, error) {
	a := p.Spec.Allocations[offset]
	namespace, pod, isPod := strings.Cut(a.PodRef, "/")
	var gone bool
	var err error
	var evidence string
	switch h, known := p.holderOf(offset); {
	case known && a.ID == parked:
		var set struct {
			Spec struct {
				Replicas int
				Ordinals struct{ Start int }
			}
		}
		gone, err = c.missing(ctx, client, kube.Path("apis/apps/v1", namespace, "statefulsets", h.set), &set)
		ordinal, _ := strconv.Atoi(pod[strings.LastIndexByte(pod, '-')+1:])
		gone, evidence = gone || ordinal < set.Spec.Ordinals.Start || ordinal >= set.Spec.Ordinals.Start+set.Spec.Replicas, "its StatefulSet has no such pod any more"
	case known:
		gone, err = c.missing(ctx, client, kube.Path("api/v1", "", "nodes", h.node), nil)
		evidence = fmt.Sprintf("its node, %s, was deleted", h.node)
	case isPod && namespace != "" && pod != "":
		gone, err = c.missing(ctx, client, kube.Path("api/v1", namespace, "pods", pod), nil)
		evidence = "Whereabouts gave it to a pod that is gone"
	}
	if !gone || err != nil {
		return "", err
	}
	return evidence, nil
}
