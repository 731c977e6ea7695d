package torture

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// tally counts the operations that ran, by kind and by how they ended. A nil one counts nothing.
type tally struct {
	// parent, if set, counts them too.
	parent          *tally
	total, together atomic.Int64
	mu              sync.Mutex
	kinds           map[string]map[string]int
}

func (t *tally) add(kind, ending string, together bool) {
	if t == nil {
		return
	}
	t.parent.add(kind, ending, together)
	if t.total.Add(1); together {
		t.together.Add(1)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.kinds == nil {
		t.kinds = map[string]map[string]int{}
	}
	if t.kinds[kind] == nil {
		t.kinds[kind] = map[string]int{}
	}
	t.kinds[kind][ending]++
}

func (t *tally) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	lines := []string{fmt.Sprintf("%d operations, %d of them at once with others", t.total.Load(), t.together.Load())}
	for _, kind := range slices.Sorted(maps.Keys(t.kinds)) {
		sum, endings := 0, []string{}
		for _, ending := range slices.Sorted(maps.Keys(t.kinds[kind])) {
			sum += t.kinds[kind][ending]
			if ending != "done" {
				endings = append(endings, fmt.Sprint(t.kinds[kind][ending], " ", ending))
			}
		}
		lines = append(lines, strings.TrimRight(fmt.Sprintf("%7d  %-20s %s", sum, kind, strings.Join(endings, ", ")), " "))
	}
	return strings.Join(lines, "\n")
}
