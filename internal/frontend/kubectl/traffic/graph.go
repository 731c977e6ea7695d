package traffic

import (
	"bytes"
	"cmp"
	"fmt"
	"html"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

// vertex is a workload, or an end that is no pod.
type vertex struct{ group, name string }

type edge struct {
	from, to vertex
	allowed  bool
}

type load struct {
	ports              map[string]bool
	connections, bytes uint64
}

// The sizes are in pixels.
const (
	boxWidth, boxHeight = 190, 46
	columnGap, rowGap   = 170, 44
	margin              = 70
)

// mostOutside is how many ends that are no pod get a box each.
const mostOutside = 12

func edgesOf(records []agentapi.FlowRecord, workloads Workloads) map[edge]*load {
	outside := map[vertex]bool{}
	vertexOf := func(end agentapi.End, labels map[string]string, isNode bool) vertex {
		if workload, isPod := workloads.Of(end, labels); isPod {
			return vertex{workload.Namespace, workload.Name}
		} else if isNode {
			return vertex{name: "the pod's node"}
		}
		v := vertex{name: display.EndName(end)}
		if !outside[v] && len(outside) == mostOutside {
			return vertex{name: "other addresses"}
		}
		outside[v] = true
		return v
	}
	edges := map[edge]*load{}
	// The busiest addresses get the boxes.
	for _, r := range slices.SortedStableFunc(slices.Values(records), func(a, b agentapi.FlowRecord) int { return cmp.Compare(b.Connections, a.Connections) }) {
		e := edge{vertexOf(r.From, r.FromLabels, r.FromNode), vertexOf(r.To, r.ToLabels, false), r.Allowed}
		if edges[e] == nil {
			edges[e] = &load{ports: map[string]bool{}}
		}
		sum := edges[e]
		sum.ports[display.Port(r.Flow)], sum.connections, sum.bytes = true, sum.connections+r.Connections, sum.bytes+r.Sent+r.Received
	}
	return edges
}

func compareVertices(a, b vertex) int {
	return cmp.Or(cmp.Compare(a.group, b.group), cmp.Compare(a.name, b.name))
}

// columnsOf puts each vertex to the right of its clients, except where they form a cycle.
func columnsOf(edges []edge) (columns [][]vertex) {
	clients := map[vertex][]vertex{}
	for _, e := range edges {
		clients[e.to] = append(clients[e.to], e.from)
		clients[e.from] = slices.Clip(clients[e.from]) // A vertex with no client needs a key too.
	}
	const visiting = -1
	columnOf := map[vertex]int{}
	var place func(vertex) int
	place = func(v vertex) int {
		if column, known := columnOf[v]; known {
			return column
		}
		columnOf[v] = visiting
		column := 0
		for _, client := range clients[v] {
			column = max(column, place(client)+1)
		}
		if columnOf[v] = column; column == len(columns) {
			columns = append(columns, nil)
		}
		columns[column] = append(columns[column], v)
		return column
	}
	for _, v := range slices.SortedFunc(maps.Keys(clients), compareVertices) {
		place(v)
	}
	return columns
}

func shorten(text string, limit int) string {
	if runes := []rune(display.Escape(text)); len(runes) > limit {
		return html.EscapeString(string(runes[:limit-1]) + "…")
	}
	return html.EscapeString(display.Escape(text))
}

// Draw writes an SVG of the workloads and the connections between them. Denied ones are red and dashed.
func Draw(out io.Writer, records []agentapi.FlowRecord, workloads Workloads) error {
	loads := edgesOf(records, workloads)
	edges := slices.SortedFunc(maps.Keys(loads), func(a, b edge) int {
		return cmp.Or(compareVertices(a.from, b.from), compareVertices(a.to, b.to), strings.Compare(fmt.Sprint(a.allowed), fmt.Sprint(b.allowed)))
	})
	columns, rows := columnsOf(edges), 1
	for _, column := range columns {
		rows = max(rows, len(column))
	}
	type point struct{ x, y int }
	corner := map[vertex]point{}
	var boxes, arrows, labels bytes.Buffer
	for x, column := range columns {
		for y, v := range column {
			at := point{margin + x*(boxWidth+columnGap), margin + (2*y+rows-len(column))*(boxHeight+rowGap)/2}
			class := "workload"
			if corner[v] = at; v.group == "" {
				class = "outside"
			}
			fmt.Fprintf(&boxes, `<g transform="translate(%d %d)"><title>%s</title><rect class="%s" width="%d" height="%d" rx="6"/>`+
				`<text x="%d" y="20" class="name">%s</text><text x="%[7]d" y="37" class="group">%[9]s</text></g>`+"\n",
				at.x, at.y, shorten(strings.TrimPrefix(v.group+"/"+v.name, "/"), 400), class, boxWidth, boxHeight,
				boxWidth/2, shorten(v.name, 24), shorten(cmp.Or(v.group, "no pod"), 28))
		}
	}
	for _, e := range edges {
		from, to, class, shift := corner[e.from], corner[e.to], "allowed", -6
		if !e.allowed {
			class, shift = "denied", 10
		}
		// An arrow between neighbouring columns runs straight. Any other arches over the boxes.
		a, d := point{from.x + boxWidth, from.y + boxHeight/2 + shift}, point{to.x, to.y + boxHeight/2 + shift}
		b, c := point{a.x + columnGap/2, a.y}, point{d.x - columnGap/2, d.y}
		if d.x-a.x != columnGap {
			a, d = point{from.x + boxWidth*2/3 + shift, from.y}, point{to.x + boxWidth/3 + shift, to.y}
			b, c = point{a.x, a.y - 44 - 2*shift}, point{d.x, d.y - 44 - 2*shift}
		}
		sum, ports := loads[e], strings.Join(slices.Sorted(maps.Keys(loads[e].ports)), " ")
		fmt.Fprintf(&arrows, `<path class="%s" marker-end="url(#%[1]s)" d="M%d %d C%d %d %d %d %d %d"><title>%s</title></path>`+"\n",
			class, a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y, shorten(fmt.Sprintf("%s to %s, %s: %s, %s, %s",
				e.from.name, e.to.name, class, ports, display.Count(sum.connections, "connection"), display.Bytes(sum.bytes)), 400))
		fmt.Fprintf(&labels, `<text class="port %s" x="%d" y="%d">%s</text>`+"\n",
			class, (a.x+3*b.x+3*c.x+d.x)/8, (a.y+3*b.y+3*c.y+d.y)/8-3, shorten(ports, 24))
	}
	_, err := fmt.Fprintf(out, svgFormat, 2*margin+max(1, len(columns))*(boxWidth+columnGap)-columnGap, 2*margin+rows*(boxHeight+rowGap)-rowGap,
		&arrows, &boxes, &labels)
	return err
}

const svgFormat = `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" text-anchor="middle">
<style>
.workload { fill: #e8f0fb; stroke: #3566a8 } .outside { fill: #f3f3f3; stroke: #888 }
.name { font-size: 13px; font-weight: bold } .group { font-size: 11px; fill: #555 }
path.allowed { fill: none; stroke: #444 } path.denied { fill: none; stroke: #c22; stroke-dasharray: 6 4 }
.port { font-size: 11px; paint-order: stroke; stroke: white; stroke-width: 4px } .port.denied { fill: #c22 }
</style>
<marker id="allowed" markerWidth="10" markerHeight="8" refX="10" refY="4" orient="auto"><path d="M0 0L10 4L0 8z" fill="#444"/></marker>
<marker id="denied" markerWidth="10" markerHeight="8" refX="10" refY="4" orient="auto"><path d="M0 0L10 4L0 8z" fill="#c22"/></marker>
<rect width="100%%" height="100%%" fill="white"/>
%s%s%s</svg>
`
