package calico

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

func TestAllFollowsChangesAndLeavesEarlierResultsAlone(t *testing.T) {
	var c Collection[int]
	c.replace(nil, "")
	random, model := rand.New(rand.NewPCG(1, 1)), map[string]int{}
	for round := range 200 {
		before := c.All()
		text := fmt.Sprint(before)
		for range random.IntN(2 * maxOutdated) {
			name, deleted := fmt.Sprint(random.IntN(40)), random.IntN(3) == 0
			c.change(Object[int]{Meta: Meta{Meta: kube.Meta{Name: name}}, Spec: round}, deleted)
			if model[name] = round; deleted {
				delete(model, name)
			}
		}
		if !slices.EqualFunc(c.All(), slices.Sorted(maps.Keys(model)), func(o Object[int], name string) bool {
			return o.Meta.Name == name && o.Spec == model[name]
		}) || fmt.Sprint(before) != text {
			t.Fatalf("round %d: got %v after %v, want %v after %s", round, c.All(), before, model, text)
		}
	}
}
