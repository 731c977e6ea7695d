// Package monitor has the metrics of what happens outside the agent: the plugins' calls, and the conntrack table.
package monitor

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

type feature struct{}

// New returns the feature.
func New() agent.Feature { return feature{} }

func (feature) Flags(*agent.Flags) {}

func (feature) Setup(a *agent.Agent) error {
	if a.Options.ServesMetrics() && !a.Options.Uninstall {
		a.OnScrape(collectConntrack, entriesGauge, limitGauge)
		countCalls(a)
	}
	return nil
}

var (
	entriesGauge = prometheus.NewDesc("cleat_conntrack_entries", "Entries in the host's conntrack table.", nil, nil)
	limitGauge   = prometheus.NewDesc("cleat_conntrack_entries_limit",
		"The number of entries at which the kernel starts to drop new connections.", nil, nil)
)

// collectConntrack sends nothing until the kernel has loaded conntrack.
func collectConntrack(out chan<- prometheus.Metric) {
	for gauge, sysctl := range map[*prometheus.Desc]kernel.Sysctl{
		entriesGauge: "net/netfilter/nf_conntrack_count", limitGauge: "net/netfilter/nf_conntrack_max",
	} {
		text, _ := sysctl.Get()
		if value, err := strconv.Atoi(text); err == nil {
			out <- agent.Gauge(gauge, value)
		}
	}
}
