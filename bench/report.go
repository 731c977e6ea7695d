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

// report renders a run as Markdown. diskSize is that of the cleat program, in bytes.
func report(opts options, results []result, diskSize int64) string {
	var cells []cell
	for _, v := range verbs {
		for _, size := range opts.sizes {
			cells = append(cells, cell{v, size})
		}
	}
	var ours, peers []result
	for _, r := range results {
		if r.stack.peer() {
			peers = append(peers, r)
		} else {
			ours = append(ours, r)
		}
	}

	parts := []string{
		fmt.Sprintf("Milliseconds, median / p95 of %d rounds:", opts.rounds),
		stackTable(results, cells, func(r result, c cell) string {
			return fmt.Sprintf("%.1f / %.1f", milliseconds(r.times[c].median()), milliseconds(r.times[c].p95()))
		}),
	}
	if len(ours) > 0 && len(peers) > 0 {
		parts = append(parts, "Times faster than the fastest peer in the column, by median:",
			stackTable(ours, cells, func(r result, c cell) string { return ratio(r, peers, c) }))
	}
	if absent := absentPeers(peers); len(absent) > 0 {
		parts = append(parts, "**Peers left out of this run: "+strings.Join(absent, ", ")+".**")
	}
	if len(ours) > 0 {
		parts = append(parts, footprint(ours, diskSize))
	}
	return strings.Join(parts, "\n\n")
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
			row = append(row, text(r, c))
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
	// Rounded down, so that a near miss never reads as its target.
	times := math.Floor(100*float64(fastest)/float64(r.times[c].median())) / 100
	target, ok := r.stack.targets[c]
	if !ok {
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
