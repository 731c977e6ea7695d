package agent

import (
	"context"
	"io/fs"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Program is the agent's name in the ledger's events.
const Program = "cleatd"

// EventLog copies the ledger's events to the agent's log. A job would repeat a warning every round, so each is logged once an hour.
type EventLog struct {
	mu     sync.Mutex
	logged map[ledger.Event]bool
	since  time.Time
}

// Record logs an event, and returns true, unless it is a repeated warning.
func (l *EventLog) Record(event ledger.Event) (logged bool) {
	level := slog.LevelInfo
	if event.Kind == ledger.Warned || event.Kind == ledger.Failed || event.Kind == ledger.Spared {
		if level = slog.LevelWarn; l.repeats(event) {
			return false
		}
	}
	fields := []any{"event", event.Kind}
	if event.ContainerID != "" {
		fields = append(fields, "container", event.ContainerID, "network", event.Network)
	}
	if event.Pod.Name != "" {
		fields = append(fields, "pod", event.Pod.String())
	}
	slog.Log(context.Background(), level, event.Detail, fields...)
	return true
}

func (l *EventLog) repeats(event ledger.Event) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.since) > time.Hour {
		l.logged, l.since = map[ledger.Event]bool{}, time.Now()
	}
	repeated := l.logged[event]
	l.logged[event] = true
	return repeated
}

// Repairs logs a feature's repairs, and counts them in one series of cleat_repairs_total.
type Repairs struct {
	agent   *Agent
	counter prometheus.Counter
}

// Repairs starts the series whose label "part" has this value. Several features can share one.
func (a *Agent) Repairs(label string) Repairs {
	return Repairs{a, a.metrics.repairs.WithLabelValues(label)}
}

// Report logs and counts repairs that were made without an engine.
func (r Repairs) Report(count int, detail string) {
	event := ledger.Event{Kind: ledger.Restored, Plugin: Program, Detail: detail}
	r.agent.Events.Record(event)
	r.agent.Ledger.Log(event)
	r.counter.Add(float64(count))
}

// WithEngine returns a job's round that gets a fresh engine each time, as each call of a plugin does.
// Whatever that engine repairs or reaps is logged and counted.
func (r Repairs) WithEngine(round func(*attach.Engine) error) func(context.Context) error {
	return func(context.Context) error {
		engine, err := attach.New(r.agent.Ledger, Program)
		if err != nil {
			return err
		}
		defer engine.Close()
		engine.RetryAfter = 5 * time.Second
		engine.Observe = r.observe
		defer engine.Finish()
		return round(engine)
	}
}

func (r Repairs) observe(event ledger.Event) (logged bool) {
	switch event.Kind {
	case ledger.Reaped:
		r.agent.metrics.reaps.Inc()
	case ledger.Restored:
		r.counter.Inc()
	default:
	}
	return r.agent.Events.Record(event)
}

// WriteFile replaces a file unless it has this content already, and logs a change.
func WriteFile(path string, content []byte, mode fs.FileMode) error {
	changed, err := install.WriteFile(path, content, mode)
	if changed && err == nil {
		slog.Info("wrote", "file", path)
	}
	return err
}
