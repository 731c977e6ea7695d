package agent

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/chain"
	"github.com/cleatnet/cleat/internal/install"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/multinet"
	"github.com/cleatnet/cleat/internal/overlay/wireguard"
)

// Runtimes that know cniVersions take the newest that they can, and the oldest in use knows 0.4.0.
const conflist = `{
  "cniVersion": "0.4.0",
  "cniVersions": ["0.4.0", "1.0.0", "1.1.0"],
  "name": "cleat",
  ` + install.AgentMark + `,
  "plugins": [{"type": "cleat", "capabilities": {"portMappings": true, "bandwidth": true, "io.kubernetes.cri.pod-annotations": true}}]
}
`

// writeFiles is a round of the job files. Runtimes start pods once these exist, so they come after the routes and the rules.
func (n *network) writeFiles(context.Context) error {
	node := n.inForce.Load()
	if n.bereft.Load() || node != nil && len(node.Subnets) == 0 {
		if err := os.Remove(n.subnetFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return waiting("a subnet")
	} else if node == nil {
		return waiting("the routes and the firewall's rules")
	}
	if n.config.BackendType == "wireguard" {
		n.noteFile(wireguard.KeyFile())
	}
	n.noteFile(n.subnetFile)
	if err := writeFile(n.subnetFile, subnetEnv(node).Bytes(), 0o644); err != nil || !n.writeConflist {
		return err
	}
	path := filepath.Join(n.confDir, install.Conflist)
	if other := primaryNetwork(n.confDir); other != "" && !install.WrittenByAgent(path) {
		n.journal.record(ledger.Event{Kind: ledger.Warned, Detail: "not writing " + path + ", since the node has the primary network " + other})
		return nil
	}
	return writeFile(path, []byte(conflist), 0o644)
}

func writeFile(path string, content []byte, mode fs.FileMode) error {
	changed, err := install.WriteFile(path, content, mode)
	if changed && err == nil {
		slog.Info("wrote", "file", path)
	}
	return err
}

// noteFile is for those that have no room for a mark, so that uninstalling finds them.
func (a *agent) noteFile(path string) {
	if path, err := filepath.Abs(path); err == nil {
		a.ledger.NoteShared(ledger.Shared{File: path})
	}
}

// primaryNetwork returns the file of a network that pods would get, if there is one.
// One that cannot be read counts, as its author may be writing it.
func primaryNetwork(dir string) string {
	files, _ := chain.Files(dir)
	for _, file := range files {
		network, problem := chain.LoadFile(file)
		if problem != nil {
			return file
		}
		// Multus only stands in front of a primary network.
		if network.ForPods() && !multinet.IsMultus(network.List) {
			return file
		}
	}
	return ""
}
