package agent

import (
	"os"
	"runtime/debug"
)

// heapGrowth is how far the heap may grow past what is live, in percent. Go's 100 suits a
// busy server. The agent is on every node and seldom allocates, so memory is dearer than collections.
const heapGrowth = 50

// spareMemory leaves the choice to GOGC where that is set.
func spareMemory() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(heapGrowth)
	}
}
