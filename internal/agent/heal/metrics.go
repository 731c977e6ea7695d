package heal

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
)

var (
	attachmentsGauge = prometheus.NewDesc("cleat_attachments", "Attachments in the ledger.", []string{"state"}, nil)
	freeGauge        = prometheus.NewDesc("cleat_free_addresses",
		"Addresses that a configured network can still lease, counted up to 2^20.", []string{"network", "range"}, nil)
)

// collect reads the gauges from the host at each scrape, since plugins change them without the agent.
func (h *healer) collect(out chan<- prometheus.Metric) {
	err := h.attachments.WithEngine(func(engine *attach.Engine) error {
		summaries, err := engine.List()
		counts := map[reclaim.State]int{reclaim.Alive: 0, reclaim.Dead: 0, reclaim.Broken: 0, reclaim.Unknown: 0}
		for _, summary := range summaries {
			counts[summary.State]++
		}
		for state, count := range counts {
			out <- agent.Gauge(attachmentsGauge, count, string(state))
		}
		for _, network := range cniconf.Load(h.options.ConfDir, h.options.BinDir, h.examine).Networks {
			for _, review := range network.Reviews {
				for _, set := range review.Sets {
					if used, size, err := engine.Usage(review.Request, set); err == nil && review.Err == nil {
						out <- agent.Gauge(freeGauge, size-used, network.Name, set.String())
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
