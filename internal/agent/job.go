package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/cleatnet/cleat/internal/cluster"
)

// Job is one of a feature's loops. Each round reads what is wanted, compares it with the host, and changes the difference.
// Events wake it, and a timer backs them up.
type Job struct {
	// Name appears in logs, in /readyz and in the metrics' label "job".
	Name  string
	Round func(context.Context) error
	// Every is the longest time between rounds.
	Every time.Duration
	// Debounce, if set, is the least time from a wake-up to the round, so that one round covers a burst of events.
	// After a slow round the job waits longer, which limits its share of a core.
	Debounce time.Duration
	// Required says that the node is ready only while the job's last round has succeeded.
	Required bool

	agent   *Agent
	wakeup  chan struct{}
	lastErr atomic.Pointer[error]
}

// CompareEvery is how often a job reads the kernel's state in full, although no event has said that it changed.
const CompareEvery = 30 * time.Second

var errNotRun = errors.New("it has not run yet")

// Waiting is the error of a round that lacks something which is expected soon. It names that thing, and is not counted as a failure.
type Waiting string

func (w Waiting) Error() string { return "waiting for " + string(w) }

// IsWaiting reports whether an error is a Waiting or a Blocked.
func IsWaiting(err error) bool {
	_, waiting := errors.AsType[Waiting](err)
	return waiting
}

// Blocked is a Waiting for another job or for the API server. If it lasts, that job or the lost contact gives the cause.
type Blocked string

func (b Blocked) Error() string { return Waiting(b).Error() }
func (b Blocked) Unwrap() error { return Waiting(b) }

// AddJob registers a job, so that it can be woken and counts for readiness before it runs. A task then runs it with RunJobs.
func (a *Agent) AddJob(j *Job) *Job {
	j.agent, j.wakeup = a, make(chan struct{}, 1)
	a.jobs = append(a.jobs, j)
	return j
}

// RunJobs runs jobs side by side until ctx ends. It skips those that are nil.
func RunJobs(ctx context.Context, jobs ...*Job) {
	var running sync.WaitGroup
	for _, j := range jobs {
		if j != nil {
			running.Go(func() { _ = j.Run(ctx) })
		}
	}
	running.Wait()
}

// Wake asks for a round, and never blocks. It does nothing for a nil job, which is one that the flags have left off.
func (j *Job) Wake() {
	if j == nil {
		return
	}
	select {
	case j.wakeup <- struct{}{}:
	default:
	}
}

// Err returns the error of the job's last round. Before the first round, it is not nil.
func (j *Job) Err() error {
	if last := j.lastErr.Load(); last != nil {
		return *last
	}
	return errNotRun
}

// SetErr replaces the result of the last round, and reports whether the new one differs.
// A feature can use it to say why a job has not started.
func (j *Job) SetErr(err error) (changed bool) {
	before := j.lastErr.Swap(&err)
	return before == nil || fmt.Sprint(*before) != fmt.Sprint(err)
}

// Substitute returns a job to run while j does not. It takes j's wake-ups, and does not count for readiness.
func (j *Job) Substitute(name string, round func(context.Context) error) *Job {
	return &Job{Name: name, Round: round, Every: j.Every, Debounce: j.Debounce, agent: j.agent, wakeup: j.wakeup}
}

// Run makes rounds until ctx ends. A failed round is tried again, so the result is always nil; it lets Run be a Task's.
func (j *Job) Run(ctx context.Context) error {
	backoff := j.backoff()
	for ctx.Err() == nil {
		started := time.Now()
		err := j.Round(ctx)
		took, pause := time.Since(started), j.Every
		if ctx.Err() != nil {
			break
		}
		if j.finishRound(took, err); err != nil {
			pause = backoff.Step()
		} else {
			backoff = j.backoff()
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		case <-j.wakeup:
			if j.Debounce > 0 {
				time.Sleep(max(j.Debounce, min(4*took, 400*time.Millisecond)))
			}
			select {
			case <-j.wakeup: // The next round covers this wake-up too.
			default:
			}
		}
	}
	return nil
}

// backoff returns the pauses after failed rounds, which never exceed Every.
func (j *Job) backoff() wait.Backoff { return cluster.Backoff(min(j.Every, 5*time.Second)) }

// finishRound updates the metrics and the readiness. It logs a failure once, however often that repeats.
func (j *Job) finishRound(took time.Duration, err error) {
	slog.Debug("round", "job", j.Name, "took", took, "error", err)
	waiting := IsWaiting(err)
	if !waiting {
		j.agent.metrics.observeRound(j.Name, took, err)
	}
	switch changed := j.SetErr(err); {
	case !changed, err == nil:
	case waiting:
		slog.Debug(err.Error(), "job", j.Name)
	default:
		slog.Error(err.Error(), "job", j.Name)
	}
	j.agent.updateReadiness()
}
