package conflist

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/base/program"
)

// Runtime is how a Kubernetes runtime picks the pods' network: it takes a directory's first file by name.
type Runtime struct {
	ConfDir, BinDir string
	// Skips is true for CRI-O and cri-dockerd, which skip a file that is broken or whose plugin is missing. containerd
	// looks no further than the first file, and starts no pod if that is unusable.
	Skips bool
}

// FindRuntime identifies the host's runtime by the name of its socket. If no socket is given, it looks for the usual
// ones, and otherwise assumes containerd.
func FindRuntime(confDir, binDir string, sockets []string) Runtime {
	skipping := []string{"/run/crio/crio.sock", "/run/cri-dockerd.sock"}
	return Runtime{ConfDir: confDir, BinDir: binDir, Skips: slices.ContainsFunc(skipping, func(usual string) bool {
		if len(sockets) > 0 {
			return filepath.Base(sockets[0]) == filepath.Base(usual)
		}
		_, err := os.Stat(usual)
		return err == nil
	})}
}

// First returns the network that the runtime uses, or the problem of the file that it stops at. If both are nil, the
// directory has no file that the runtime can use.
func (r Runtime) First() (*Network, *Problem) { return r.FirstBut(func(Network) bool { return false }) }

// FirstBut is like First, but leaves out the networks for which ignore is true.
func (r Runtime) FirstBut(ignore func(Network) bool) (*Network, *Problem) {
	files, _ := Files(r.ConfDir)
	for _, file := range files {
		network, problem := LoadFile(file)
		if problem == nil && ignore(network) {
			continue
		} else if problem == nil {
			problem = r.refuse(network)
		}
		if problem == nil {
			return &network, nil
		} else if !r.Skips {
			return nil, problem
		}
	}
	return nil, nil
}

// Marked reports whether the file starts with a byte-order mark, which Cleat accepts and libcni does not.
func (n Network) Marked() bool {
	data, _ := read(n.File)
	return !bytes.Equal(data, bom.Trim(data))
}

// refuse returns why the runtime cannot use a network that Cleat can read.
func (r Runtime) refuse(network Network) *Problem {
	if network.Marked() {
		return inFile(network.File, errors.New("it starts with a byte-order mark, which runtimes refuse"))
	}
	// containerd stays with a list even while one of its chained plugins is not installed yet.
	plugins := network.Plugins[:1]
	if r.Skips {
		plugins = network.Plugins
	}
	for _, plugin := range plugins {
		if plugin.MissingFrom(r.BinDir) {
			return inFile(network.File, fmt.Errorf("its plugin %s is not in %s", plugin.Type, r.BinDir))
		}
	}
	return nil
}

// MissingFrom reports whether the plugin's program is in none of the directories. If they lack Cleat too, they may not be
// the runtime's directories, so it returns false.
func (p Plugin) MissingFrom(binDirs ...string) bool {
	_, hasCleat := program.Find("cleat", binDirs...)
	_, found := program.Find(p.Type, binDirs...)
	return hasCleat && !found
}
