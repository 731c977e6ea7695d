package podnetwork

import (
	"cmp"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agentapi"
)

// Metrics counts and logs what a network's mesh does. Its methods are called one at a time.
type Metrics struct {
	repairs agent.Repairs
	changes prometheus.Counter
	last    atomic.Pointer[peerCount]
}

type peerCount struct {
	all      int
	refusals map[string]error
}

var peersGauge = prometheus.NewDesc("cleat_peers", "Other nodes of the cluster.", []string{"state"}, nil)

// NewMetrics registers them. It may be called only during Setup.
func NewMetrics(a *agent.Agent) *Metrics {
	m := &Metrics{repairs: a.Repairs("overlay"), changes: a.Metrics().NewCounter(prometheus.CounterOpts{
		Name: "cleat_overlay_changes_total", Help: "Routes and other entries for peers that were written or removed.",
	})}
	a.OnScrape(func(out chan<- prometheus.Metric) {
		if peers := m.last.Load(); peers != nil {
			out <- agent.Gauge(peersGauge, peers.all-len(peers.refusals), string(agentapi.Routed))
			out <- agent.Gauge(peersGauge, len(peers.refusals), string(agentapi.Refused))
		}
	}, peersGauge)
	return m
}

// NoteDevices reports the repairs of the tunnel's devices.
func (m *Metrics) NoteDevices(tunnel mesh.Tunnel) {
	for _, fault := range tunnel.Repaired {
		m.repairs.Report(1, "repaired: "+fault)
	}
}

// NoteSync reports what a sync has changed, and logs the refusals that are new. Those are by the peers' names.
func (m *Metrics) NoteSync(outcome mesh.Outcome, err error, peers int, refusals map[string]error) {
	m.changes.Add(float64(outcome.Changes))
	before := cmp.Or(m.last.Swap(&peerCount{peers, refusals}), new(peerCount))
	for name, refusal := range refusals {
		if fmt.Sprint(before.refusals[name]) != refusal.Error() {
			slog.Warn("sending nothing to a node", "node", name, "reason", refusal)
		}
	}
	if count := len(outcome.Repaired); count > 0 && err == nil {
		m.repairs.Report(count, fmt.Sprintf("put back %d of the overlay's entries, such as the %s", count, outcome.Repaired[0]))
	}
}
