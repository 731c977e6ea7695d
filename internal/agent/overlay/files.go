package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/overlay/wireguard"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A runtime that knows cniVersions takes the newest version that it can. The oldest runtime in use knows only 0.4.0.
const primaryConflist = `{
  "cniVersion": "0.4.0",
  "cniVersions": ["0.4.0", "1.0.0", "1.1.0"],
  "name": "cleat",
  ` + install.AgentMark + `,
  "plugins": [{"type": "cleat", "capabilities": {"portMappings": true, "bandwidth": true, "io.kubernetes.cri.pod-annotations": true}}]
}
`

// writeFiles is a round of the job files. Runtimes start pods once these exist, so they come after the routes and the rules.
func (n *network) writeFiles(context.Context) error {
	node := n.agent.Snapshot().InForce
	if n.noSubnet.Load() || node != nil && len(node.Subnets) == 0 {
		if err := os.Remove(n.subnetFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return agent.Blocked("a subnet")
	} else if node == nil {
		return agent.Blocked("the routes and the firewall's rules")
	}
	if n.config.BackendType == "wireguard" {
		n.recordFile(wireguard.KeyFile())
	}
	n.recordFile(n.subnetFile)
	if err := agent.WriteFile(n.subnetFile, subnetEnv(node).Bytes(), 0o644); err != nil || !n.writeConflist {
		return err
	}
	if err := n.writeNetwork(); err != nil {
		return err
	} else if err := cniconf.CheckPrimary(n.agent.Options.Runtime(), node.Subnets, n.examine); err != nil {
		return fmt.Errorf("%w; correct that file, or move it out of %s", err, n.agent.Options.ConfDir)
	}
	return nil
}

// writeNetwork writes the conflist, unless the runtime has a network for pods already.
// Multus's file does not count as one, since it only runs another network.
func (n *network) writeNetwork() error {
	path := filepath.Join(n.agent.Options.ConfDir, install.Conflist)
	if !install.WrittenByAgent(path) {
		other, _ := n.agent.Options.Runtime().FirstBut(func(network conflist.Network) bool { return network.IsMultus() })
		if other != nil && other.ForPods() {
			// That is no fault in itself. writeFiles fails if the network is not Cleat's.
			if other.File != n.otherPrimary {
				slog.Info("not writing " + path + ", since the node has the primary network " + other.File)
				n.otherPrimary = other.File
			}
			return nil
		} else if info, err := os.Lstat(path); err == nil && info.Size() > 0 {
			return nil // The file is the operator's, even if it is broken. An empty one may be ours, after a power cut.
		}
	}
	return agent.WriteFile(path, []byte(primaryConflist), 0o644)
}

// recordFile records a file that has no room for Cleat's mark, so that uninstalling finds it.
func (n *network) recordFile(path string) {
	if path, err := filepath.Abs(path); err == nil {
		n.ledger.NoteShared(ledger.Shared{File: path})
	}
}
