package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// The chart's measures, in pixels.
const (
	panelWidth, panelHeight = 340, 220
	marginLeft, marginTop   = 50, 34
	panelGap, legendRow     = 60, 18
)

// The colours stay apart for the colour-blind, and peers are dashed too.
var colours = []string{"#0072b2", "#009e73", "#56b4e9", "#7f7f7f", "#d55e00", "#e69f00", "#cc79a7"}

// growthChart draws the median time of each verb against the number of pods, as SVG.
func growthChart(results []result, sizes []int) string {
	var svg strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	legendTop := marginTop + panelHeight + 56
	width, height := marginLeft+2*panelWidth+panelGap+24, legendTop+legendRow*((len(results)+1)/2)
	draw(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" height="%[2]d" font-family="sans-serif" font-size="12" role="img">`, width, height)
	draw(`<title>Median time of ADD and DEL against the number of pods on the host</title><rect width="100%%" height="100%%" fill="white"/>`)

	most, slowest := max(1, slices.Max(sizes)), 0.0
	for _, r := range results {
		for _, times := range r.times {
			slowest = max(slowest, milliseconds(times.median()))
		}
	}
	const lines = 5
	step := math.Pow(10, math.Floor(math.Log10(slowest/lines)))
	step *= math.Ceil(slowest / lines / step)
	for column, v := range verbs {
		left := marginLeft + column*(panelWidth+panelGap)
		x := func(size int) int { return left + size*panelWidth/most }
		y := func(ms float64) float64 { return marginTop + panelHeight*(1-ms/(lines*step)) }
		draw(`<text x="%d" y="%d" font-weight="bold">%s, in milliseconds</text>`, left, marginTop-14, v)
		for i := range lines + 1 {
			at := float64(i) * step
			draw(`<path d="M%d %.1fh%d" stroke="#ddd"/><text x="%d" y="%.1f" text-anchor="end">%.3g</text>`, left, y(at), panelWidth, left-6, y(at)+4, at)
		}
		for _, size := range sizes {
			draw(`<text x="%d" y="%d" text-anchor="middle">%d</text>`, x(size), marginTop+panelHeight+16, size)
		}
		draw(`<text x="%d" y="%d" text-anchor="middle">pods on the host</text>`, left+panelWidth/2, marginTop+panelHeight+32)
		for i, r := range results {
			var points []string
			for _, size := range sizes {
				if times := r.times[cell{v, size}]; len(times) > 0 {
					points = append(points, fmt.Sprintf("%d,%.1f", x(size), y(milliseconds(times.median()))))
				}
			}
			draw(`<polyline points="%s" %s/>`, strings.Join(points, " "), pen(i, r.stack))
		}
	}
	for i, r := range results {
		rows := (len(results) + 1) / 2
		x, y := marginLeft+i/rows*(panelWidth+panelGap), legendTop+i%rows*legendRow
		draw(`<path d="M%d %dh28" %s/><text x="%d" y="%d">%s</text>`, x, y-4, pen(i, r.stack), x+36, y, html.EscapeString(strings.ReplaceAll(r.stack.title, "`", "")))
	}
	draw(`</svg>`)
	return svg.String()
}

func pen(i int, s stack) string {
	dashes := "none"
	if s.peer() {
		dashes = "6 4"
	}
	return fmt.Sprintf(`fill="none" stroke="%s" stroke-width="2" stroke-dasharray="%s"`, colours[i%len(colours)], dashes)
}
