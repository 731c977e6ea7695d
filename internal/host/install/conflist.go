package install

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
)

const (
	// Conflist is the network that the agent writes for a new cluster.
	Conflist = "10-cleat.conflist"
	// AgentMark is a key in each network that the agent writes. Runtimes ignore it.
	AgentMark = `"` + AgentMarkKey + `": "` + AgentMarkValue + `"`
)

// The key and the value of AgentMark.
const (
	AgentMarkKey   = "writtenBy"
	AgentMarkValue = "cleatd"
)

// WrittenByAgent reports whether the file at path contains AgentMark.
func WrittenByAgent(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	data, _ := os.ReadFile(path)
	return bytes.Contains(data, []byte(AgentMark))
}

// AgentFiles lists the files in a directory of networks that the agent wrote.
func AgentFiles(confDir string) (paths []string) {
	entries, _ := os.ReadDir(confDir)
	for _, entry := range entries {
		paths = append(paths, filepath.Join(confDir, entry.Name()))
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !WrittenByAgent(path) })
}
