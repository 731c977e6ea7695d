package multinetwork

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/whereabouts"
)

// usage has how full Whereabouts' pools are, on the few nodes that report them.
type usage struct {
	reports func() bool
	// pause is the least time between readings, since every ADD and DEL can wake the job that makes them.
	pause  time.Duration
	readAt time.Time
	latest atomic.Pointer[[]agentapi.Range]
}

// refresh reports no pool rather than an old count. Its failure is not the job's, whose other steps read the same objects.
func (u *usage) refresh(ctx context.Context, pools *whereabouts.Pools) {
	if !u.reports() {
		u.latest.Store(nil)
	} else if time.Since(u.readAt) >= u.pause {
		ranges, err := pools.Usage(ctx)
		if err != nil {
			slog.Debug("could not count the pools' addresses", "error", err)
		}
		u.latest.Store(&ranges)
		u.readAt = time.Now()
	}
}

func (u *usage) ranges() ([]agentapi.Range, error) {
	if latest := u.latest.Load(); latest != nil {
		return *latest, nil
	}
	return nil, nil
}
