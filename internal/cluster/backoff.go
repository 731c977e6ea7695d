package cluster

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"time"
)

// Backoff spaces out the tries of something that keeps failing.
type Backoff struct {
	// Longest is the limit of the pauses.
	Longest time.Duration
	last    time.Duration
}

// Next returns the next pause. It varies, so that nodes do not all come back at once.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, 100*time.Millisecond), b.Longest)
	return b.last/2 + rand.N(b.last/2)
}

// Reset starts again from the shortest pause. Call it after a success.
func (b *Backoff) Reset() { b.last = 0 }

// Persist runs a watch again whenever it ends, until ctx does. It logs a failure once, however long that lasts.
func Persist(ctx context.Context, what string, watch func(context.Context) error) {
	backoff, failing := Backoff{Longest: 5 * time.Second}, ""
	for {
		started := time.Now()
		err := watch(ctx)
		if ctx.Err() != nil {
			return
		} else if time.Since(started) > time.Minute {
			backoff.Reset()
			failing = ""
		}
		if err != nil && err.Error() != failing {
			failing = err.Error()
			slog.Warn("cannot follow "+what+"; trying again", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(backoff.Next()):
		}
	}
}
