package traffic

import (
	"cmp"
	"maps"
	"slices"
)

// slot is room in a layer: for a box, or for an arrow to pass. The even layers have the boxes. So no arrow runs behind a box, and
// each has room of its own for its label.
type slot struct {
	layer int
	// y is the middle.
	y, height   float64
	left, right []*slot
}

// layout has a slot for each vertex, and the slots of each edge from left to right. An edge from a vertex to itself has only one.
type layout struct {
	layers [][]*slot
	boxes  map[vertex]*slot
	routes map[edge][]*slot
	height float64
}

func compareVertices(a, b vertex) int {
	return cmp.Or(cmp.Compare(a.group, b.group), cmp.Compare(a.name, b.name))
}

func layOut(edges []edge) *layout {
	l := &layout{boxes: map[vertex]*slot{}, routes: map[edge][]*slot{}}
	l.addBoxes(edges)
	for _, e := range edges {
		first, last := l.boxes[e.from], l.boxes[e.to]
		if first.layer > last.layer {
			first, last = last, first
		}
		route := []*slot{first}
		for layer := first.layer + 1; layer <= last.layer; layer++ {
			previous, next := route[len(route)-1], last
			if layer < last.layer {
				next = l.add(layer, laneHeight)
			}
			previous.right, next.left, route = append(previous.right, next), append(next.left, previous), append(route, next)
		}
		l.routes[e] = route
	}
	l.arrange()
	return l
}

func (l *layout) add(layer int, height float64) *slot {
	for len(l.layers) <= layer {
		l.layers = append(l.layers, nil)
	}
	s := &slot{layer: layer, height: height}
	l.layers[layer] = append(l.layers[layer], s)
	return s
}

// addBoxes puts each vertex to the right of its clients, except where they form a cycle.
func (l *layout) addBoxes(edges []edge) {
	clients := map[vertex][]vertex{}
	for _, e := range edges {
		clients[e.to] = append(clients[e.to], e.from)
		clients[e.from] = slices.Clip(clients[e.from]) // A vertex with no client needs a key too.
	}
	visited := map[vertex]bool{}
	var place func(vertex)
	place = func(v vertex) {
		if visited[v] {
			return
		}
		visited[v] = true
		layer := 0
		for _, client := range clients[v] {
			if place(client); l.boxes[client] != nil {
				layer = max(layer, l.boxes[client].layer+2)
			}
		}
		height := float64(boxHeight + rowGap)
		if slices.Contains(clients[v], v) {
			height += 2 * loopHeight
		}
		l.boxes[v] = l.add(layer, height)
	}
	for _, v := range slices.SortedFunc(maps.Keys(clients), compareVertices) {
		place(v)
	}
}

// arrange moves each slot towards its neighbours, first from one side and then from the other. That undoes most crossings.
func (l *layout) arrange() {
	const rounds = 8
	for range rounds {
		for _, layer := range slices.Backward(l.layers) {
			align(layer, func(s *slot) []*slot { return s.right })
		}
		for _, layer := range l.layers {
			align(layer, func(s *slot) []*slot { return s.left })
		}
	}
	for range rounds {
		for _, layer := range l.layers {
			align(layer, func(s *slot) []*slot { return slices.Concat(s.left, s.right) })
		}
	}
	all := slices.Concat(l.layers...)
	if len(all) == 0 {
		return
	}
	top := all[0].y
	for _, s := range all {
		top = min(top, s.y-s.height/2)
	}
	for _, s := range all {
		s.y += margin - top
		l.height = max(l.height, s.y+s.height/2+margin)
	}
}

// align puts a layer's slots as near to the mean of their neighbours as they can be without overlapping.
func align(layer []*slot, neighbours func(*slot) []*slot) {
	for _, s := range layer {
		if others := neighbours(s); len(others) > 0 {
			s.y = 0
			for _, other := range others {
				s.y += other.y / float64(len(others))
			}
		}
	}
	slices.SortStableFunc(layer, func(a, b *slot) int { return cmp.Compare(a.y, b.y) })
	// Slots that would overlap form a stack, which moves as one.
	type stack struct {
		top, height float64
		count       int
	}
	var stacks []stack
	for _, s := range layer {
		lower := stack{s.y - s.height/2, s.height, 1}
		for ; len(stacks) > 0; stacks = stacks[:len(stacks)-1] {
			upper := stacks[len(stacks)-1]
			overlap, count := upper.top+upper.height-lower.top, upper.count+lower.count
			if overlap <= 0 {
				break
			}
			lower = stack{upper.top - overlap*float64(lower.count)/float64(count), upper.height + lower.height, count}
		}
		stacks = append(stacks, lower)
	}
	for _, one := range stacks {
		for _, s := range layer[:one.count] {
			s.y, one.top = one.top+s.height/2, one.top+s.height
		}
		layer = layer[one.count:]
	}
}

// span returns a slot's left and right edge.
func (s *slot) span() (left, right float64) {
	left = float64(margin + s.layer/2*(boxWidth+labelWidth+2*bendWidth))
	if s.layer%2 == 0 {
		return left, left + boxWidth
	}
	return left + boxWidth + bendWidth, left + boxWidth + bendWidth + labelWidth
}

// towards returns the height at which an arrow to a neighbour leaves a slot. A box spreads its arrows over its side.
func (s *slot) towards(neighbour *slot) float64 {
	side, above := s.right, 0
	if neighbour.layer < s.layer {
		side = s.left
	}
	for _, other := range side {
		if other.y < neighbour.y {
			above++
		}
	}
	return s.y + boxHeight*(float64(above+1)/float64(len(side)+1)-0.5)
}
