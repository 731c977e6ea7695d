package ocicni

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// podLocks lets only one call at a time work on a pod, and lets GC run alone. Unlike with a mutex, a caller can stop
// waiting for a plugin that hangs.
type podLocks struct {
	mu sync.Mutex
	// busy holds the sandbox ID of each pod that has a call running.
	busy map[podName]string
	// collectors counts the GCs that wait or run. They hold back new calls.
	collectors int
	collecting bool
	// changed is closed to wake the waiting callers.
	changed chan struct{}
}

type podName struct{ namespace, name string }

func (t *podLocks) forPod(ctx context.Context, pod PodNetwork) (release func(), err error) {
	name := podName{pod.Namespace, pod.Name}
	err = t.await(ctx, func() bool {
		if _, busy := t.busy[name]; busy || t.collectors > 0 {
			return false
		}
		if t.busy == nil {
			t.busy = map[podName]string{}
		}
		t.busy[name] = pod.ID
		return true
	})
	if err != nil {
		return nil, fmt.Errorf("wait for GC or another call on the pod: %w", err)
	}
	return func() { t.change(func() { delete(t.busy, name) }) }, nil
}

// forGC waits until no other call is running. It also returns the IDs of the sandboxes whose calls it had to wait for.
func (t *podLocks) forGC(ctx context.Context) (overlapped []string, release func(), err error) {
	t.change(func() {
		t.collectors++
		overlapped = slices.Collect(maps.Values(t.busy))
	})
	err = t.await(ctx, func() bool {
		if t.collecting || len(t.busy) > 0 {
			return false
		}
		t.collecting = true
		return true
	})
	if err != nil {
		t.change(func() { t.collectors-- })
		return nil, nil, fmt.Errorf("wait for running calls: %w", err)
	}
	return overlapped, func() { t.change(func() { t.collectors--; t.collecting = false }) }, nil
}

// await calls take, under the lock, after each change until it succeeds.
func (t *podLocks) await(ctx context.Context, take func() bool) error {
	for {
		t.mu.Lock()
		if take() {
			t.mu.Unlock()
			return nil
		}
		if t.changed == nil {
			t.changed = make(chan struct{})
		}
		changed := t.changed
		t.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (t *podLocks) change(fn func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fn()
	if t.changed != nil {
		close(t.changed)
		t.changed = nil
	}
}
