package feed

import (
	"cmp"
	"context"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// A pod must not start without a cluster-wide policy that was written before it was scheduled. To compare a hundred of them
// with the server's takes longer than all the rest of an ADD. So that begins when the watch brings the pod, while the kubelet
// is still preparing it, and pods that are scheduled together share one comparison.

// comparisonLasts is how long after its start a comparison serves the pods that were scheduled before it.
const comparisonLasts = 10 * time.Second

// comparison is one catching up with all cluster-wide kinds. Its err is set before done is closed.
type comparison struct {
	started time.Time
	done    chan struct{}
	err     error
}

// clusterWide is the state of the comparisons. The feed's lock guards it.
type clusterWide struct {
	// scheduled is when the watch last brought a new pod of this node.
	scheduled time.Time
	// latest is nil if the last one has failed, and running says that it is under way.
	latest  *comparison
	running bool
}

// noteScheduled is told of a new pod of this node. The caller holds the lock.
func (f *Feed) noteScheduled() {
	if f.clusterWide.scheduled = time.Now(); !f.clusterWide.running {
		f.compare()
	}
}

// compare starts a comparison. It belongs to no one pod, so only the client's timeout ends it. The caller holds the lock.
func (f *Feed) compare() *comparison {
	w, next := &f.clusterWide, &comparison{started: time.Now(), done: make(chan struct{})}
	w.latest, w.running = next, true
	go func() {
		defer close(next.done)
		for _, take := range f.startReads(context.Background(), "") {
			next.err = cmp.Or(next.err, take())
		}
		f.Update(func(*policy.Cluster) {
			if w.latest != next {
				return
			} else if w.running = false; next.err != nil {
				w.latest = nil
			} else if w.scheduled.After(next.started) {
				f.compare()
			}
		})
	}()
	return next
}

// catchUpClusterWide starts a comparison for a sandbox, unless one that is recent enough has begun. take waits for it.
func (f *Feed) catchUpClusterWide(ctx context.Context, sandbox ledger.Pod) (take func() error) {
	var wanted *comparison
	f.Update(func(c *policy.Cluster) {
		w := &f.clusterWide
		if wanted = w.latest; wanted == nil || !c.Knows(sandbox) ||
			wanted.started.Before(w.scheduled) || time.Since(wanted.started) > comparisonLasts {
			wanted = f.compare()
		}
	})
	return func() error {
		select {
		case <-wanted.done:
			return wanted.err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// startReads starts to read the namespaced kinds of policy in a namespace. Without a namespace, it reads the cluster-wide kinds.
func (f *Feed) startReads(ctx context.Context, namespace string) (takes []func() error) {
	for _, k := range f.kinds {
		if k.state().namespaced == (namespace != "") && !k.state().staged {
			takes = append(takes, k.catchUp(ctx, namespace))
		}
	}
	return takes
}
