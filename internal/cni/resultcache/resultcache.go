// Package resultcache reads libcni's cache, in which a runtime or Multus keeps the arguments and the result of each ADD.
package resultcache

import (
	"bytes"
	"cmp"
	"encoding/json"
	"iter"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/cni"
)

const (
	// RuntimeDir is the cache of runtimes that keep libcni's default.
	RuntimeDir = "/var/lib/cni/results"
	// Kind marks the entries of libcni 0.8 and later. Before that, the file held only the result.
	Kind = "cniCacheV1"
)

// Entry is one attachment's file.
type Entry struct {
	Kind         string          `json:"kind"`
	ContainerID  string          `json:"containerId"`
	Config       []byte          `json:"config"`
	IfName       string          `json:"ifName"`
	Network      string          `json:"networkName"`
	Netns        string          `json:"netns,omitempty"`
	Args         [][2]string     `json:"cniArgs,omitempty"`
	Capabilities map[string]any  `json:"capabilityArgs,omitempty"`
	Result       json.RawMessage `json:"result,omitempty"`
}

// FileName returns the name of an attachment's file. It is ambiguous, since each
// part may hold "-", so only a file's content says whose it is.
func FileName(network, containerID, ifName string) string {
	return network + "-" + containerID + "-" + ifName
}

// Decode parses a file's content into an Entry, or into a struct that embeds one.
func Decode(data []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber() // A float would round a large rate.
	return decoder.Decode(into)
}

// Read returns the entry at path, or false if it is missing or corrupt.
func Read(path string) (entry Entry, ok bool) {
	data, err := os.ReadFile(path)
	if err != nil || Decode(data, &entry) != nil {
		return Entry{}, false
	}
	return entry, true
}

// All yields the path and the entry of each file in dir. It skips corrupt files, which a crash can leave.
func All(dir string) iter.Seq2[string, Entry] {
	return func(yield func(string, Entry) bool) {
		files, _ := os.ReadDir(dir) // A missing cache is empty.
		for _, file := range files {
			path := filepath.Join(dir, file.Name())
			if entry, ok := Read(path); ok && !yield(path, entry) {
				return
			}
		}
	}
}

// DecodeResult returns ADD's result, whatever its version.
func (e Entry) DecodeResult() (cni.Result, error) { return cni.DecodeResult(e.Result, cni.Newest) }

// Namespace returns the path of the container's network namespace, or "" if the entry does not give it.
func (e Entry) Namespace() string {
	// Older releases of libcni have the path only in the result, whose other keys need not be valid for this.
	var result struct {
		Interfaces []struct{ Name, Sandbox string }
	}
	_ = json.Unmarshal(e.Result, &result)
	var own, other string
	for _, in := range result.Interfaces {
		if other = cmp.Or(other, in.Sandbox); in.Name == e.IfName {
			own = cmp.Or(own, in.Sandbox)
		}
	}
	return cmp.Or(e.Netns, own, other)
}

// Arg returns the last value of a name in CNI_ARGS, or "".
func (e Entry) Arg(name string) (value string) {
	for _, pair := range e.Args {
		if pair[0] == name {
			value = pair[1]
		}
	}
	return value
}
