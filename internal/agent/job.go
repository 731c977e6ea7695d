package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/cluster"
)

// job is one of the agent's loops. Each round reads what is wanted, compares it with the host, and changes the difference.
type job struct {
	name  string
	round func(context.Context) error
	// every is the longest time between rounds.
	every time.Duration
	// gather, if set, lets a burst of notices pass before a round, and limits the job's share of a core.
	gather time.Duration
	// gates says that the node is not ready while the job fails.
	gates bool

	wakeup  chan struct{}
	trouble atomic.Pointer[error]
}

var errNotRun = errors.New("it has not run yet")

// waiting is the error of a round that lacks something which is on its way.
type waiting string

func (w waiting) Error() string { return "waiting for " + string(w) }

// blocked is a wait for another job or for the API server. If it lasts, the cause is reported there.
type blocked string

func (b blocked) Error() string { return waiting(b).Error() }
func (b blocked) Unwrap() error { return waiting(b) }

// failure returns the error of the job's last round.
func (j *job) failure() error {
	if last := j.trouble.Load(); last != nil {
		return *last
	}
	return errNotRun
}

// setFailure reports whether the error, which may be nil, differs from the last.
func (j *job) setFailure(err error) (changed bool) {
	before := j.trouble.Swap(&err)
	return before == nil || fmt.Sprint(*before) != fmt.Sprint(err)
}

// add makes a job known, so that it can be woken and counts for readiness before it runs.
func (a *agent) add(j *job) *job {
	j.wakeup = make(chan struct{}, 1)
	a.jobs = append(a.jobs, j)
	return j
}

// wake asks for a round. A nil job is one that this agent does not run.
func (j *job) wake() {
	if j == nil {
		return
	}
	select {
	case j.wakeup <- struct{}{}:
	default:
	}
}

// run loops until ctx ends.
func (a *agent) run(ctx context.Context, j *job) {
	backoff := cluster.Backoff{Longest: min(j.every, 5*time.Second)}
	for ctx.Err() == nil {
		started := time.Now()
		err := j.round(ctx)
		took, pause := time.Since(started), j.every
		if ctx.Err() != nil {
			return
		}
		if a.conclude(j, took, err); err != nil {
			pause = backoff.Next()
		} else {
			backoff.Reset()
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		case <-j.wakeup:
			if j.gather > 0 {
				time.Sleep(max(j.gather, min(4*took, 400*time.Millisecond)))
			}
			select {
			case <-j.wakeup: // The next round covers it.
			default:
			}
		}
	}
}

// conclude logs a round's failure once, however often it repeats.
func (a *agent) conclude(j *job, took time.Duration, err error) {
	slog.Debug("round", "job", j.name, "took", took, "error", err)
	_, waits := errors.AsType[waiting](err)
	if !waits {
		a.metrics.observe(j.name, took, err)
	}
	switch changed := j.setFailure(err); {
	case !changed, err == nil:
	case waits:
		slog.Debug(err.Error(), "job", j.name)
	default:
		slog.Error(err.Error(), "job", j.name)
	}
	a.noteReadiness()
}
