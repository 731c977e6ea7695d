package migrate

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// CalicoNodeRuns reports whether calico-node is in the caller's network namespace.
func CalicoNodeRuns() bool { return runsHere("calico-node", "calico-felix") }

// runsHere reports whether a process with one of these names is in the caller's network namespace.
func runsHere(names ...string) bool {
	own, _ := os.Stat("/proc/thread-self/ns/net")
	processes, _ := filepath.Glob("/proc/[0-9]*")
	return slices.ContainsFunc(processes, func(process string) bool {
		name, _ := os.ReadFile(process + "/comm")
		if !slices.Contains(names, strings.TrimSpace(string(name))) {
			return false
		}
		// Cleat's agent may itself be installed under that name.
		other, _ := os.Stat(process + "/ns/net")
		self, _ := os.Readlink("/proc/self")
		return os.SameFile(own, other) && filepath.Base(process) != self
	})
}
