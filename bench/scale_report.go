package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	coldStartTarget    = 2 * time.Second
	joinTarget         = 50 * time.Millisecond
	repairTarget       = time.Second
	legacyRepairTarget = 5 * time.Second
)

var residenceTargets = map[int]int64{smallCluster: 40 * megabyte, largeCluster: 80 * megabyte}

func scaleReport(runs []scaleRun, full []*fullNode, withKubernetes bool) string {
	sections := []string{
		fmt.Sprintf("`cleatd` with vxlan and masquerade. Times are in milliseconds; a pair is the median and the worst of %d joins or %d repairs, and the worst is judged. "+
			"Memory is read %v after those.", joins, repairs, rest),
		clusterTable(runs),
	}
	if !withKubernetes {
		sections = append(sections, "**Kubernetes was left out of this run: there is no kube-apiserver.**")
	}
	return strings.Join(append(sections, fmt.Sprintf("The same with %d pods that have two host ports each:", fullNodePods), fullNodeTable(full)), "\n\n")
}

func clusterTable(runs []scaleRun) string {
	header := []string{"Measure"}
	rows := [][]string{
		{"Cold start to all routes, from the process's start"}, {"The same, from the list's arrival"},
		{"A node joins: acknowledgement to route"}, {"Kernel's notices per join: its own; others"},
		{"Repair of a deleted route"}, {"Repair of the deleted tunnel device"},
		{"Resident (VmRSS), MB"}, {"Of that, the program's file"}, {"Peak (VmHWM), MB"},
	}
	for _, r := range runs {
		header = append(header, fmt.Sprintf("%s, %d nodes", r.store, r.nodes))
		target := residenceTargets[r.nodes]
		for i, text := range []string{
			fmt.Sprintf("%.0f", milliseconds(r.fromStart)),
			fmt.Sprintf("%.0f (under %.0f: %s)", milliseconds(r.fromList), milliseconds(coldStartTarget), verdict(r.fromList < coldStartTarget)),
			judged(r.joins, joinTarget),
			fmt.Sprintf("%g; %g (no others: %s)", float64(r.own)/joins, float64(r.strays)/joins, verdict(r.strays == 0)),
			judged(r.route, repairTarget), judged(r.device, repairTarget),
			fmt.Sprintf("%s (under %d: %s)", megabytes(r.memory.now), target/megabyte, verdict(r.memory.now < target)),
			megabytes(r.memory.files), megabytes(r.memory.peak),
		} {
			rows[i] = append(rows[i], text)
		}
	}
	return table(header, rows)
}

func fullNodeTable(nodes []*fullNode) string {
	var rows [][]string
	for _, f := range nodes {
		name, target := "nftables", repairTarget
		if f.backend == legacy {
			name, target = "iptables-legacy", legacyRepairTarget
		}
		rows = append(rows, []string{name, judged(f.repairs, target), fmt.Sprintf("%.2f", 100*f.idle), megabytes(f.memory.now), megabytes(f.memory.peak)})
	}
	return table([]string{"Firewall", "Repair after a flush", fmt.Sprintf("Idle for %v, %% of a core", idleTime), "Resident, MB", "Peak, MB"}, rows)
}

func judged(times samples, target time.Duration) string {
	worst := slices.Max(times)
	return fmt.Sprintf("%.1f / %.1f (under %.0f: %s)", milliseconds(times.median()), milliseconds(worst), milliseconds(target), verdict(worst < target))
}

func megabytes(size int64) string { return fmt.Sprintf("%.1f", float64(size)/megabyte) }
