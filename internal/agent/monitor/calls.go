package monitor

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/ledger"
)

// callBuckets reach from a chained plugin's few milliseconds to the minute for which a call waits for a lock.
var callBuckets = []float64{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 15, 60}

// calls counts what the plugins have left in the ledger. Only the host's active agent does, so no call counts twice.
type calls struct {
	reader    *ledger.CallReader
	durations *prometheus.HistogramVec
	failures  *prometheus.CounterVec
}

func countCalls(a *agent.Agent) {
	c := &calls{reader: a.Ledger.NewCallReader()}
	c.durations = a.Metrics().NewHistogramVec(prometheus.HistogramOpts{
		Name: "cleat_cni_duration_seconds", Help: "How long a plugin takes to answer ADD or DEL.", Buckets: callBuckets,
	}, []string{"verb", "plugin"})
	c.failures = a.Metrics().NewCounterVec(prometheus.CounterOpts{
		Name: "cleat_cni_failures_total", Help: "Calls of ADD or DEL that a plugin answered with an error.",
	}, []string{"verb", "cause"})
	// Prometheus would not see an increase in a series that first appears with its first failure.
	for _, cause := range ledger.Causes {
		c.failures.WithLabelValues("ADD", string(cause))
		c.failures.WithLabelValues("DEL", string(cause))
	}
	job := a.AddJob(&agent.Job{Name: "calls", Round: c.take, Every: 2 * time.Second})
	a.AddTask(agent.Task{Run: job.Run})
	a.OnStop(c.reader.Close)
}

// take is a round of the job calls.
func (c *calls) take(context.Context) error {
	taken, err := c.reader.Take()
	for _, call := range taken {
		c.durations.WithLabelValues(call.Verb, call.Plugin).Observe(call.Took.Seconds())
		if slices.Contains(ledger.Causes, call.Cause) {
			c.failures.WithLabelValues(call.Verb, string(call.Cause)).Inc()
		} else if call.Cause != "" {
			c.failures.WithLabelValues(call.Verb, string(ledger.CauseOther)).Inc() // The plugin may be of a later release.
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The run directory was deleted. The runner puts it back, and then wakes every job.
	}
	return err
}
