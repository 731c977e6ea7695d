package heal

import (
	"context"
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
)

var attachmentsGauge = prometheus.NewDesc("cleat_attachments", "Attachments in the ledger.", []string{"state"}, nil)

// collect reads the gauge from the host at each scrape, since plugins change it without the agent.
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
		return err
	})(context.Background())
	if err != nil {
		out <- prometheus.NewInvalidMetric(attachmentsGauge, err)
	}
}

// ranges counts the leases in each range of the host's configured networks.
func (h *healer) ranges() (all []agentapi.Range, err error) {
	err = h.attachments.WithEngine(func(engine *attach.Engine) (failures error) {
		for _, network := range cniconf.Load(h.options.ConfDir, h.options.BinDir, h.examine).Networks {
			for _, review := range network.Reviews {
				if review.Err != nil {
					continue
				}
				for _, set := range review.Sets {
					used, size, err := engine.Usage(review.Request, set)
					if err != nil {
						failures = errors.Join(failures, fmt.Errorf("count the leases of network %s: %w", network.Name, err))
						continue
					}
					all = append(all, agentapi.Range{
						Network: network.Name, Range: set.String(), Size: uint64(size), Free: uint64(max(0, size-used)),
					})
				}
			}
		}
		return failures
	})(context.Background())
	return all, err
}
