package agent

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/policy"
)

type metrics struct {
	registry                          *prometheus.Registry
	reaps, overlayChanges, policyCuts prometheus.Counter
	repairs, failures                 *prometheus.CounterVec
	rounds, policyWrites              *prometheus.HistogramVec
}

func newMetrics(a *agent) *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	with := promauto.With(m.registry)
	m.reaps = with.NewCounter(prometheus.CounterOpts{Name: "cleat_reaps_total", Help: "Dead attachments and leftovers that the agent has removed."})
	m.overlayChanges = with.NewCounter(prometheus.CounterOpts{Name: "cleat_overlay_changes_total", Help: "Routes and other entries for peers that were written or removed."})
	m.repairs = with.NewCounterVec(prometheus.CounterOpts{Name: "cleat_repairs_total", Help: "Things that were deleted or changed, and that the agent has put back."}, []string{"part"})
	m.failures = with.NewCounterVec(prometheus.CounterOpts{Name: "cleat_sync_failures_total", Help: "Rounds of a job that failed."}, []string{"job"})
	m.rounds = with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "cleat_sync_duration_seconds", Help: "How long a round of a job takes.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 8),
	}, []string{"job"})
	m.policyCuts = with.NewCounter(prometheus.CounterOpts{Name: "cleat_policy_cut_connections_total", Help: "Connections that were cut since a change forbade them."})
	m.policyWrites = with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "cleat_policy_write_duration_seconds", Help: "How long it takes to compile and load a change to NetworkPolicy's tables, or the whole.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 8),
	}, []string{"kind"})
	for _, part := range []string{"attachment", "firewall", "overlay", "policy"} {
		m.repairs.WithLabelValues(part)
	}
	m.registry.MustRegister(holdings{a}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

func (m *metrics) observe(job string, took time.Duration, err error) {
	m.rounds.WithLabelValues(job).Observe(took.Seconds())
	if failures := m.failures.WithLabelValues(job); err != nil {
		failures.Inc()
	}
}

// holdings reads its gauges from the host at each scrape, since plugins change them without the agent.
type holdings struct{ *agent }

var (
	readyGauge       = prometheus.NewDesc("cleat_ready", "Whether the node can serve pods.", nil, nil)
	attachmentsGauge = prometheus.NewDesc("cleat_attachments", "Attachments in the ledger.", []string{"state"}, nil)
	freeGauge        = prometheus.NewDesc("cleat_free_addresses", "Addresses that a configured network can still lease, counted up to 2^20.", []string{"network", "range"}, nil)
	deniedCounter    = prometheus.NewDesc("cleat_policy_denied_packets_total", "Packets that NetworkPolicy has dropped, or in audit mode would have.", []string{"reason"}, nil)
	contactGauge     = prometheus.NewDesc("cleat_api_last_contact_timestamp_seconds", "The time up to which the agent has all that the API server has, or 0.", nil, nil)
	peersGauge       = prometheus.NewDesc("cleat_peers", "Other nodes of the cluster.", []string{"state"}, nil)
)

func (h holdings) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{readyGauge, attachmentsGauge, freeGauge, peersGauge, contactGauge, deniedCounter} {
		out <- desc
	}
}

func (h holdings) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	gauge(readyGauge, map[bool]int{true: 1}[h.ready.Load()])
	if contact := h.contact(); contact != nil {
		gauge(contactGauge, int(max(0, contact.Last.Unix())))
	}
	if h.network != nil {
		if view := h.network.view.Load(); view != nil {
			gauge(peersGauge, len(view.Peers)-len(view.refusals), string(agentapi.Routed))
			gauge(peersGauge, len(view.refusals), string(agentapi.Refused))
		}
	}
	for _, reason := range []string{string(policy.Ingress), string(policy.Egress), policy.Forged} {
		if h.enforcer == nil {
			break
		} else if packets, err := enforce.Denied(reason); err == nil {
			out <- prometheus.MustNewConstMetric(deniedCounter, prometheus.CounterValue, float64(packets), reason)
		}
	}
	err := h.withEngine("", func(engine *attach.Engine) error {
		summaries, err := engine.List()
		counts := map[reclaim.State]int{reclaim.Alive: 0, reclaim.Dead: 0, reclaim.Broken: 0, reclaim.Unknown: 0}
		for _, summary := range summaries {
			counts[summary.State]++
		}
		for state, count := range counts {
			gauge(attachmentsGauge, count, string(state))
		}
		for _, network := range cniconf.Load(h.confDir, h.binDir, h.examine).Networks {
			for _, review := range network.Reviews {
				for _, set := range review.Sets {
					if used, size, err := engine.Usage(review.Request, set); err == nil && review.Err == nil {
						gauge(freeGauge, size-used, network.Name, set.String())
					}
				}
			}
		}
		return err
	})(context.Background())
	if err != nil {
		out <- prometheus.NewInvalidMetric(attachmentsGauge, err)
	}
}
