package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

const (
	megabyte     = 1e6
	diskTarget   = 8 * megabyte
	memoryTarget = 10 * megabyte
)

const (
	// iptablesTarget is in times faster than the reference plugins on the same back end.
	iptablesTarget = 2
	// growthTarget is how many times as long an ADD may take beside maxSize pods as beside one.
	growthTarget = 1.5
	// samePortTarget allows for noise in "as fast".
	samePortTarget = 0.95
)

// report renders a run as Markdown. diskSize is that of the cleat program, in bytes.
func report(opts options, results []result, diskSize int64) string {
	var cells []cell
	for _, v := range verbs {
		for _, size := range opts.sizes {
			cells = append(cells, cell{v, size})
		}
	}
	// Ratios are given where there are targets.
	judged := slices.DeleteFunc(slices.Clone(cells), func(c cell) bool { return stacks[0].targets[c] == 0 })
	ours, peers := split(results)
	parts := []string{
		fmt.Sprintf("Milliseconds, median / p95 of %d rounds:", opts.rounds),
		stackTable(results, cells, func(r result, c cell) string {
			return fmt.Sprintf("%.1f / %.1f", milliseconds(r.times[c].median()), milliseconds(r.times[c].p95()))
		}),
	}
	native := slices.DeleteFunc(slices.Clone(ours), func(r result) bool { return r.stack.targets == nil })
	if len(native) > 0 && len(peers) > 0 {
		parts = append(parts, "Times faster than the fastest peer in the column, by median:",
			stackTable(native, judged, func(r result, c cell) string { return ratio(r, peers, c) }))
	}
	if paired := slices.DeleteFunc(slices.Clone(ours), func(r result) bool { return versus(r, peers) == nil }); len(paired) > 0 {
		parts = append(parts, "The `iptables` driver, in times faster than the reference plugins on the same back end:",
			stackTable(paired, judged, func(r result, c cell) string {
				return judge(versus(r, peers).times[c].median(), r.times[c].median(), iptablesTarget)
			}))
	}
	if absent := absentPeers(peers); len(absent) > 0 {
		parts = append(parts, "**Peers left out of this run: "+strings.Join(absent, ", ")+".**")
	}
	if len(native) > 0 && opts.sizes[0] == 1 && slices.Max(opts.sizes) == maxSize {
		parts = append(parts, flatness(native))
	}
	if len(ours) > 0 {
		parts = append(parts, footprint(ours, diskSize))
	}
	return strings.Join(parts, "\n\n")
}

func split(results []result) (ours, peers []result) {
	for _, r := range results {
		if r.stack.peer() {
			peers = append(peers, r)
		} else {
			ours = append(ours, r)
		}
	}
	return ours, peers
}

func versus(r result, peers []result) *result {
	if i := slices.IndexFunc(peers, func(peer result) bool { return peer.stack.name == r.stack.versus }); i >= 0 {
		return &peers[i]
	}
	return nil
}

func flatness(ours []result) string {
	var rows [][]string
	for _, r := range ours {
		growth := math.Ceil(100*float64(r.times[cell{add, maxSize}].median())/float64(r.times[cell{add, 1}].median())) / 100
		late, interval := compare(r.latePort, r.firstPort, samePortTarget)
		rows = append(rows, []string{
			r.stack.title, fmt.Sprintf("%.2f (target %g or less: %s)", growth, growthTarget, verdict(growth <= growthTarget)),
			fmt.Sprintf("%.1f, %.1f", r.firstPort.median(), r.latePort.median()), late, interval,
		})
	}
	return table([]string{"Stack", "ADD beside 1,000 pods, in times that beside one", "Thousand connections a second to the first host port, the 1,000th", "Their ratio", "95% interval"}, rows)
}

func stackTable(results []result, cells []cell, text func(result, cell) string) string {
	header := []string{"Stack"}
	for _, c := range cells {
		noun := "pods"
		if c.size == 1 {
			noun = "pod"
		}
		header = append(header, fmt.Sprintf("%s, %d %s", c.verb, c.size, noun))
	}
	var rows [][]string
	for _, r := range results {
		row := []string{r.stack.title}
		for _, c := range cells {
			if len(r.times[c]) == 0 {
				row = append(row, "")
			} else {
				row = append(row, text(r, c))
			}
		}
		rows = append(rows, row)
	}
	return table(header, rows)
}

func ratio(r result, peers []result, c cell) string {
	fastest := peers[0].times[c].median()
	for _, peer := range peers[1:] {
		fastest = min(fastest, peer.times[c].median())
	}
	return judge(fastest, r.times[c].median(), r.stack.targets[c])
}

// judge says how many times faster ours is, and if there is a target, whether that is enough.
func judge(theirs, ours time.Duration, target float64) string {
	// Rounded down, so that a near miss never reads as its target.
	times := math.Floor(100*float64(theirs)/float64(ours)) / 100
	if target == 0 {
		return fmt.Sprintf("%.2f", times)
	}
	return fmt.Sprintf("%.2f (target %g: %s)", times, target, verdict(times >= target))
}

func absentPeers(peers []result) []string {
	var names []string
	for _, s := range stacks {
		if s.peer() && !slices.ContainsFunc(peers, func(r result) bool { return r.stack.name == s.name }) {
			names = append(names, s.name)
		}
	}
	return names
}

func footprint(ours []result, diskSize int64) string {
	row := func(what string, size, target int64) []string {
		return []string{what, fmt.Sprintf("%.2f (target under %d: %s)", float64(size)/megabyte, target/megabyte, verdict(size < target))}
	}
	rows := [][]string{row("On disk", diskSize, diskTarget)}
	for _, r := range ours {
		rows = append(rows, row("Peak resident: "+r.stack.title, r.peak, memoryTarget))
	}
	return table([]string{"`cleat`", "MB"}, rows)
}

func table(header []string, rows [][]string) string {
	line := func(row []string) string { return "| " + strings.Join(row, " | ") + " |" }
	lines := []string{line(header), strings.Repeat("|---", len(header)) + "|"}
	for _, row := range rows {
		lines = append(lines, line(row))
	}
	return strings.Join(lines, "\n")
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "**missed**"
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
