package cluster

import (
	"context"
	"log/slog"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Backoff returns the pauses between the tries of something that keeps failing. They double from at most 100 ms to at most
// longest. The jitter adds up to as much again to each step, so that the nodes of a cluster do not all come back at once.
func Backoff(longest time.Duration) wait.Backoff {
	first := min(100*time.Millisecond, longest)
	return wait.Backoff{Duration: first / 2, Factor: 2, Jitter: 1, Steps: math.MaxInt, Cap: longest / 2}
}

// Persist runs a watch again whenever it ends, until ctx does. It logs a failure once, however long that lasts.
func Persist(ctx context.Context, what string, watch func(context.Context) error) {
	const longest = 5 * time.Second
	backoff, failing := Backoff(longest), ""
	for {
		started := time.Now()
		err := watch(ctx)
		if ctx.Err() != nil {
			return
		} else if time.Since(started) > time.Minute {
			backoff, failing = Backoff(longest), ""
		}
		if err != nil && err.Error() != failing {
			failing = err.Error()
			slog.Warn("cannot follow "+what+"; trying again", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(backoff.Step()):
		}
	}
}
