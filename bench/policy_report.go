package main

import (
	"fmt"
	"time"
)

const (
	policyChangeTarget = 50 * time.Millisecond
	policyLoadTarget   = time.Second
	policyRateTarget   = 0.9
	policyAddTarget    = 10 * time.Millisecond
	policyMemoryTarget = 100 * megabyte
)

func (r *policyRun) report() string {
	var rows [][]string
	for _, change := range r.changes {
		rows = append(rows, []string{change.what + " changes: acknowledgement to kernel, ms", judged(change.times, policyChangeTarget), ""})
	}
	rate := func(what, unit string, both [2]rates) []string {
		times, interval := compare(both[policed], both[plain], policyRateTarget)
		return []string{what + ", times that with no policy", times, fmt.Sprintf("%.1f against %.1f %s; 95%% interval %s", both[policed].median(), both[plain].median(), unit, interval)}
	}
	with, without := r.adds[policed].median(), r.adds[plain].median()
	rows = append(rows,
		[]string{"Full compile and load, after the table's deletion, ms", judged(r.loads, policyLoadTarget), fmt.Sprintf("A start, with the server's lists: %.0f", milliseconds(r.coldStart))},
		rate("New connections", "thousand a second", r.connections), rate("Throughput", "Gbit/s", r.streams),
		[]string{
			"Time that policy adds to ADD, ms", fmt.Sprintf("%.1f (under %.0f: %s)", milliseconds(with-without), milliseconds(policyAddTarget), verdict(with-without < policyAddTarget)),
			fmt.Sprintf("Medians of %d: %.1f against %.1f", len(r.adds[policed]), milliseconds(with), milliseconds(without)),
		},
		[]string{
			"Agent's resident memory (VmRSS), MB", fmt.Sprintf("%s (under %d: %s)", megabytes(r.memory.now), int(policyMemoryTarget/megabyte), verdict(r.memory.now < policyMemoryTarget)),
			"Peak (VmHWM): " + megabytes(r.memory.peak),
		},
	)
	return fmt.Sprintf("NetworkPolicy with %d pods, %d NetworkPolicies and %d ClusterNetworkPolicies in the cluster, and %d pods on the node. A pair is the median and the worst of %d changes or %d loads, "+
		"and the worst is judged. Traffic goes between two pods of the node, so both sides' policies apply; no policy is a node like it without `--network-policy`.\n\n%s",
		policyPods, policies, clusterPolicies, policyNamespaces, 2*policyChanges, policyLoads, table([]string{"Measure", "Result", "Detail"}, rows))
}
