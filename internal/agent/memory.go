package agent

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/cleatnet/cleat/internal/agent/overlay/mesh"
)

const (
	// heapGrowth is how far the heap may grow past what is live, in percent. Go's 100 suits a
	// busy server. The agent is on every node and seldom allocates, so memory is dearer than collections.
	heapGrowth = 50
	// loadGrowth is the same during a whole load of NetworkPolicy, which doubles what is live.
	loadGrowth = 30
	// mostCores is enough for the jobs. Go keeps a cache and a collector's worker for each core in use.
	mostCores = 4
)

// spareMemory sets the runtime for a small daemon, except where GOGC or GOMAXPROCS says otherwise.
func (a *agent) spareMemory(ctx context.Context) {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(heapGrowth)
	}
	if os.Getenv("GOMAXPROCS") != "" || runtime.GOMAXPROCS(0) <= mostCores {
		return
	}
	runtime.GOMAXPROCS(mostCores)
	if a.network == nil {
		return
	}
	go func() {
		select {
		case <-ctx.Done():
		case <-a.network.vetted:
			// Pods' packets may pass through this process, and they need every core.
			if _, carries := a.network.mesh.Backend.(mesh.Carrier); carries {
				runtime.SetDefaultGOMAXPROCS()
			}
		}
	}()
}

// spareMemoryForLoad lowers the peak of a whole load, and returns what gives the memory back afterwards.
func spareMemoryForLoad() (done func()) {
	if os.Getenv("GOGC") != "" {
		return func() { go debug.FreeOSMemory() }
	}
	debug.SetGCPercent(loadGrowth)
	return func() {
		debug.SetGCPercent(heapGrowth)
		go debug.FreeOSMemory()
	}
}
