package agent

import (
	"cmp"
	"errors"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// poolReporters is how many nodes report the cluster-wide pools. If all did, 5,000 nodes would each read the same objects
// and export the same series. More than one do, so that an agent's restart leaves no gap.
const poolReporters = 3

var (
	rangeSizeGauge = prometheus.NewDesc("cleat_addresses",
		"Addresses in a range of a configured network, counted up to 2^20.", []string{"network", "range"}, nil)
	rangeFreeGauge = prometheus.NewDesc("cleat_free_addresses",
		"Addresses that a configured network can still lease, counted up to 2^20.", []string{"network", "range"}, nil)
	poolSizeGauge = prometheus.NewDesc("cleat_pool_addresses",
		"Addresses in a cluster-wide pool, counted up to 2^32. Only three nodes report it.", []string{"pool", "range"}, nil)
	poolFreeGauge = prometheus.NewDesc("cleat_pool_free_addresses",
		"Addresses that a cluster-wide pool can still give, counted up to 2^32. Only three nodes report it.", []string{"pool", "range"}, nil)
)

// ReportsPools reports whether this node is one of the few that keep count of the cluster-wide pools.
func (k *Kubernetes) ReportsPools() bool { return k.Nodes.AmongFirst(poolReporters) }

// OnRanges registers a source of address ranges, for the metrics and for the request ListRanges.
// It must not wait for the cluster. With an error, it may still return the ranges that it could count.
func (a *Agent) OnRanges(list func() ([]agentapi.Range, error)) {
	a.onRanges = append(a.onRanges, list)
}

// ranges returns those of all sources, in order and once each.
func (a *Agent) ranges() (all []agentapi.Range, err error) {
	for _, list := range a.onRanges {
		some, listErr := list()
		all, err = append(all, some...), errors.Join(err, listErr)
	}
	if contact := a.Contact(); contact != nil && contact.Lost != "" {
		all = slices.DeleteFunc(all, func(r agentapi.Range) bool { return r.Shared }) // Their counts may be out of date.
	}
	compare := func(a, b agentapi.Range) int {
		return cmp.Or(cmp.Compare(a.Network, b.Network), cmp.Compare(a.Range, b.Range))
	}
	slices.SortStableFunc(all, compare)
	return slices.CompactFunc(all, func(a, b agentapi.Range) bool { return compare(a, b) == 0 && a.Shared == b.Shared }), err
}

func (a *Agent) collectRanges(out chan<- prometheus.Metric) {
	all, err := a.ranges()
	for _, r := range all {
		size, free := rangeSizeGauge, rangeFreeGauge
		if r.Shared {
			size, free = poolSizeGauge, poolFreeGauge
		}
		out <- Gauge(size, int(r.Size), r.Network, r.Range)
		out <- Gauge(free, int(r.Free), r.Network, r.Range)
	}
	if err != nil {
		out <- prometheus.NewInvalidMetric(rangeFreeGauge, err)
	}
}
