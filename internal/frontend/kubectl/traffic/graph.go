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
	boxWidth, boxHeight, rowGap = 180, 46, 20
	labelWidth, bendWidth       = 84, 50
	laneHeight, loopHeight      = 16, 26
	margin                      = 24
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
	placed, width := layOut(edges), 0.0
	var boxes, arrows, labels bytes.Buffer
	for _, v := range slices.SortedFunc(maps.Keys(placed.boxes), compareVertices) {
		left, right := placed.boxes[v].span()
		class := "workload"
		if width = max(width, right); v.group == "" {
			class = "outside"
		}
		fmt.Fprintf(&boxes, `<g transform="translate(%.0f %.0f)"><title>%s</title><rect class="%s" width="%d" height="%d" rx="6"/>`+
			`<text x="%d" y="20" class="name">%s</text><text x="%[7]d" y="37" class="group">%[9]s</text></g>`+"\n",
			left, placed.boxes[v].y-boxHeight/2, shorten(strings.TrimPrefix(v.group+"/"+v.name, "/"), 400), class, boxWidth, boxHeight,
			boxWidth/2, shorten(v.name, 22), shorten(cmp.Or(v.group, "no pod"), 28))
	}
	for _, e := range edges {
		class := "allowed"
		if !e.allowed {
			class = "denied"
		}
		path, x, y := placed.arrow(e)
		sum, ports := loads[e], strings.Join(slices.Sorted(maps.Keys(loads[e].ports)), " ")
		fmt.Fprintf(&arrows, `<path class="%s" marker-end="url(#%[1]s)" d="%s"><title>%s</title></path>`+"\n",
			class, path, shorten(fmt.Sprintf("%s to %s, %s: %s, %s, %s",
				e.from.name, e.to.name, class, ports, display.Count(sum.connections, "connection"), display.Bytes(sum.bytes)), 400))
		fmt.Fprintf(&labels, `<text class="port %s" x="%.0f" y="%.0f">%s</text>`+"\n", class, x, y+4, shorten(ports, 18))
	}
	_, err := fmt.Fprintf(out, svgFormat, width+margin, max(margin, placed.height), &arrows, &boxes, &labels)
	return err
}

// arrow returns an edge's path, and the middle of its label. That is next to the server.
func (l *layout) arrow(e edge) (path string, x, y float64) {
	route := slices.Clone(l.routes[e])
	if len(route) == 1 {
		x, _ = route[0].span()
		if x, y = x+boxWidth/4, route[0].y-boxHeight/2; !e.allowed {
			x += boxWidth / 2
		}
		return fmt.Sprintf("M%.0f %.0f c0 -%d 40 -%[3]d 40 0", x-20, y, loopHeight), x, y - loopHeight - 2
	}
	backwards := route[0] != l.boxes[e.from]
	if backwards {
		slices.Reverse(route)
	}
	ends := func(s *slot) (entry, exit float64) {
		if entry, exit = s.span(); backwards {
			return exit, entry
		}
		return entry, exit
	}
	_, x = ends(route[0])
	y = route[0].towards(route[1])
	path = fmt.Sprintf("M%.0f %.0f", x, y)
	for i, next := range route[1:] {
		entry, exit := ends(next)
		height := next.towards(route[i])
		if i == len(route)-2 {
			// The head needs a straight piece.
			entry, exit = entry-(entry-x)/5, entry
		}
		path += fmt.Sprintf(" C%.0f %.0f %.0[1]f %.0[3]f %.0[4]f %.0[3]f H%.0[5]f", (x+entry)/2, y, height, entry, exit)
		x, y = exit, height
	}
	label := route[len(route)-2]
	left, right := label.span()
	return path, (left + right) / 2, label.y
}

const svgFormat = `<svg xmlns="http://www.w3.org/2000/svg" width="%.0f" height="%.0f" font-family="sans-serif" text-anchor="middle">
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
