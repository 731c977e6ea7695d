package whereabouts

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cni"
)

// editor makes a node's changes to the pools. One write is under way at a time, since more
// would only conflict, and it carries every change that has come to wait for that pool.
type editor struct {
	writeLock chan struct{}

	mu      sync.Mutex
	waiting []*edit
}

// edit is one caller's change to one pool.
type edit struct {
	in   store
	pool string
	// apply changes nothing if it fails. It is repeated when a write fails, which may yet have landed.
	apply func(*pool) error
	// prepare, if set, comes before all changes of a write. Only the first edit's prepare is run.
	prepare func(context.Context, *pool) error

	// These are protected by the editor's writeLock.
	done    bool
	written *pool
	refusal error
}

// edit returns the pool as it was written, which others may read too, or nil if there is no such pool.
func (r *editor) edit(ctx context.Context, in store, name string, apply func(*pool) error) (*pool, error) {
	return r.submit(ctx, &edit{in: in, pool: name, apply: apply})
}

func (r *editor) submit(ctx context.Context, own *edit) (*pool, error) {
	defer r.enlist(own)()
	select {
	case r.writeLock <- struct{}{}:
		defer func() { <-r.writeLock }()
	case <-ctx.Done():
		return nil, cni.TryAgainLater.Errorf("too many calls are waiting for the cluster's pools: %w", ctx.Err())
	}
	for pause := 2 * time.Millisecond; !own.done; pause = min(2*pause, 250*time.Millisecond) {
		// A failure is this caller's alone. The others try again when they get the lock, with their own deadline.
		if err := r.commit(ctx, own.in, own.pool); apierrors.IsConflict(err) && ctx.Err() == nil {
			time.Sleep(rand.N(pause))
		} else if err != nil {
			return nil, err
		}
	}
	return own.written, own.refusal
}

// read waits for the write under way, which may hold the allocation of an ADD that gave up.
func (r *editor) read(ctx context.Context, in store, name string) (*pool, error) {
	return r.edit(ctx, in, name, func(*pool) error { return nil })
}

// rewrite changes an offset, unless its allocation is no longer the one that was seen.
func (r *editor) rewrite(ctx context.Context, in store, seen *pool, offset string,
	change func(now *pool, offset string)) (*pool, error) {
	return r.edit(ctx, in, seen.Metadata.Name, func(now *pool) error {
		if now.Spec.Allocations[offset] == seen.Spec.Allocations[offset] {
			change(now, offset)
		}
		return nil
	})
}

func (r *editor) enlist(e *edit) (withdraw func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting = append(r.waiting, e)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.waiting = slices.DeleteFunc(r.waiting, func(other *edit) bool { return other == e })
	}
}

func (r *editor) waitingFor(in store, name string) []*edit {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.waiting), func(e *edit) bool { return e.done || e.in != in || e.pool != name })
}

func (r *editor) commit(ctx context.Context, in store, name string) error {
	// Taken before the pool is read, so that no caller gets an answer from a state that is older than its request.
	batch := r.waitingFor(in, name)
	p, err := in.load(ctx, name)
	if err != nil {
		return err
	}
	refusals := make([]error, len(batch))
	if p != nil {
		if i := slices.IndexFunc(batch, func(e *edit) bool { return e.prepare != nil }); i >= 0 {
			if err := batch[i].prepare(ctx, p); err != nil {
				return err
			}
		}
		for i, e := range batch {
			refusals[i] = e.apply(p)
		}
		if err := in.save(ctx, p); err != nil {
			return err
		}
	}
	for i, e := range batch {
		e.done, e.written, e.refusal = true, p, refusals[i]
	}
	return nil
}

// callOrder runs one container's calls one at a time. An allocation continues when its plugin is killed, and the release that
// follows must see everything that the allocation made.
type callOrder struct {
	// busy maps a container's ID to a channel that is closed when its call ends.
	busy sync.Map
}

func (o *callOrder) enter(ctx context.Context, containerID string) (leave func(), _ error) {
	own := make(chan struct{})
	for {
		earlier, taken := o.busy.LoadOrStore(containerID, own)
		if !taken {
			return func() { o.busy.Delete(containerID); close(own) }, nil
		}
		select {
		case <-earlier.(chan struct{}):
		case <-ctx.Done():
			return nil, cni.TryAgainLater.Errorf("an earlier call for container %s is still at work on the cluster's pools: %w",
				containerID, ctx.Err())
		}
	}
}
