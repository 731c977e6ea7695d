package agent

import (
	"os"
	"runtime"
	"runtime/debug"
)

const (
	// heapGrowth is how far the heap may grow past what is live, in percent. Go's 100 suits a busy server.
	// The agent runs on every node and seldom allocates, so memory costs more than collections do.
	heapGrowth = 50
	// peakGrowth replaces it during work that doubles what is live.
	peakGrowth = 30
	// maxCores is enough for the jobs. Go keeps a cache and a collector's worker for each core in use.
	maxCores = 4
)

// LimitMemory tunes Go's runtime for a small daemon, except where GOGC or GOMAXPROCS is set.
func LimitMemory() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(heapGrowth)
	}
	if os.Getenv("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) > maxCores {
		runtime.GOMAXPROCS(maxCores)
	}
}

// UseAllCores lifts LimitMemory's limit on cores, for a feature that forwards pods' packets in this process.
func UseAllCores() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.SetDefaultGOMAXPROCS()
	}
}

// LimitPeak collects garbage sooner during work that allocates much. Calling done returns the memory to the kernel.
func LimitPeak() (done func()) {
	if os.Getenv("GOGC") != "" {
		return func() { go debug.FreeOSMemory() }
	}
	debug.SetGCPercent(peakGrowth)
	return func() {
		debug.SetGCPercent(heapGrowth)
		go debug.FreeOSMemory()
	}
}
