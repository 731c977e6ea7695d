package probe

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
)

func TestSamplesLeaveNoNodeOut(t *testing.T) {
	for _, size := range []int{1, 2, 9, 10, 100} {
		var nodes []agentapi.Peer
		for i := range size {
			nodes = append(nodes, agentapi.Peer{Name: fmt.Sprint("node", i), State: agentapi.Routed})
		}
		pinged := map[string]bool{}
		for i, self := range nodes {
			others := slices.Delete(slices.Clone(nodes), i, i+1)
			for op, want := range map[agentapi.Op]int{
				agentapi.ListPeers: 0, agentapi.ProbePeers: size - 1, agentapi.SamplePeers: min(size-1, sampleSize),
			} {
				if got := Choose(op, self.Name, others); len(got) != want {
					t.Fatalf("%s among %d nodes: chose %v, want %d", op, size, got, want)
				}
			}
			maps.Copy(pinged, Choose(agentapi.SamplePeers, self.Name, others))
		}
		if size > 1 && len(pinged) != size {
			t.Errorf("only %d of %d nodes are in a sample", len(pinged), size)
		}
	}
}
