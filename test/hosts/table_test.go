// Package hosts crosses the hosts that people have with what happens to them.
// Each cell checks real packets, the host's own connectivity and the doctor's verdict.
package hosts

import (
	"flag"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var (
	everyCell = flag.Bool("all", false, "run every cell, not a sample")
	seed      = flag.Uint64("seed", 1, "picks the sample")
)

func TestMain(m *testing.M) { os.Exit(nettest.MainWithAgent(m.Run)) }

func TestHostsAndEvents(t *testing.T) {
	// The sample has each shape once, and each event at least once.
	order := rand.New(rand.NewPCG(*seed, 0)).Perm(len(shapes))
	for i, shape := range shapes {
		for j, event := range events {
			if !*everyCell && order[i]%len(events) != j {
				continue
			}
			t.Run(shape.name+"/"+event.name, func(t *testing.T) {
				t.Parallel()
				h := newHost(t, shape)
				h.startContainers()
				h.check("at first")
				event.happen(h)
				h.check("after the event")
				h.replace(h.containers[0])
				h.check("after a container was replaced")
				h.wantNothingLeft()
			})
		}
	}
}
