package agent

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

// journal copies the agent's events to its log. The loops would repeat a complaint every round, so it lets each through once an hour.
type journal struct {
	mu    sync.Mutex
	said  map[ledger.Event]bool
	since time.Time
}

// record reports whether the event is news.
func (j *journal) record(event ledger.Event) (news bool) {
	level := slog.LevelInfo
	if event.Kind == ledger.Warned || event.Kind == ledger.Failed || event.Kind == ledger.Spared {
		if level = slog.LevelWarn; !j.first(event) {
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

// repaired logs and counts a repair that no engine has made.
func (a *agent) repaired(part string, count int, detail string) {
	event := ledger.Event{Kind: ledger.Restored, Plugin: program, Detail: detail}
	a.journal.record(event)
	a.ledger.Log(event)
	a.metrics.repairs.WithLabelValues(part).Add(float64(count))
}

func (j *journal) first(event ledger.Event) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if time.Since(j.since) > time.Hour {
		j.said, j.since = map[ledger.Event]bool{}, time.Now()
	}
	said := j.said[event]
	j.said[event] = true
	return !said
}
