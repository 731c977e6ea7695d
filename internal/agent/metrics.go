package agent

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// metrics are the series that belong to no single feature.
type metrics struct {
	registry          *prometheus.Registry
	reaps             prometheus.Counter
	repairs, failures *prometheus.CounterVec
	rounds            *prometheus.HistogramVec
}

// DurationBuckets suit a histogram of work that takes from a millisecond to some seconds.
var DurationBuckets = prometheus.ExponentialBuckets(0.001, 4, 8)

var (
	readyGauge   = prometheus.NewDesc("cleat_ready", "Whether the node can serve pods.", nil, nil)
	contactGauge = prometheus.NewDesc("cleat_api_last_contact_timestamp_seconds",
		"The time up to which the agent has all that the API server has, or 0.", nil, nil)
)

func newMetrics(a *Agent) *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	with := promauto.With(m.registry)
	m.reaps = with.NewCounter(prometheus.CounterOpts{
		Name: "cleat_reaps_total", Help: "Dead attachments and leftovers that the agent has removed.",
	})
	m.repairs = with.NewCounterVec(prometheus.CounterOpts{
		Name: "cleat_repairs_total", Help: "Things that were deleted or changed, and that the agent has put back.",
	}, []string{"part"})
	m.failures = with.NewCounterVec(prometheus.CounterOpts{
		Name: "cleat_sync_failures_total", Help: "Rounds of a job that failed.",
	}, []string{"job"})
	m.rounds = with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "cleat_sync_duration_seconds", Help: "How long a round of a job takes.", Buckets: DurationBuckets,
	}, []string{"job"})
	m.registry.MustRegister(
		collector{a.collect, []*prometheus.Desc{readyGauge, contactGauge}},
		collector{a.collectRanges, []*prometheus.Desc{rangeSizeGauge, rangeFreeGauge, poolSizeGauge, poolFreeGauge}},
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	return m
}

func (a *Agent) collect(out chan<- prometheus.Metric) {
	out <- Gauge(readyGauge, map[bool]int{true: 1}[a.Snapshot().Ready])
	if contact := a.Contact(); contact != nil {
		out <- Gauge(contactGauge, int(max(0, contact.Last.Unix())))
	}
}

func (m *metrics) observeRound(job string, took time.Duration, err error) {
	m.rounds.WithLabelValues(job).Observe(took.Seconds())
	// The counter is looked up after a success too, so that its series starts at zero.
	if failures := m.failures.WithLabelValues(job); err != nil {
		failures.Inc()
	}
}

// Metrics returns a factory whose counters, gauges and histograms appear in /metrics.
func (a *Agent) Metrics() promauto.Factory { return promauto.With(a.metrics.registry) }

// OnScrape registers a function that reads the values of some series each time /metrics is asked for.
func (a *Agent) OnScrape(collect func(chan<- prometheus.Metric), series ...*prometheus.Desc) {
	a.metrics.registry.MustRegister(collector{collect, series})
}

// Gauge returns one value for an OnScrape function to send.
func Gauge(series *prometheus.Desc, value int, labels ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(series, prometheus.GaugeValue, float64(value), labels...)
}

// collector differs from prometheus.CollectorFunc in that registering it does not call the function.
type collector struct {
	collect func(chan<- prometheus.Metric)
	series  []*prometheus.Desc
}

func (c collector) Collect(out chan<- prometheus.Metric) { c.collect(out) }

func (c collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.series {
		out <- desc
	}
}
