package overlay

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/overlay/wireguard"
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
	if change := n.changeStatus.Load(); n.config.BackendType == "wireguard" || change != nil && slices.Contains(change.From, "wireguard") {
		n.recordFile(wireguard.KeyFile())
	}
	n.recordFile(n.subnetFile)
	if err := agent.WriteFile(n.subnetFile, subnetEnv(node).Bytes(), 0o644); err != nil {
		return err
	}
	return n.conflist.Keep(n.agent.Options, primaryConflist, node.Subnets)
}

// recordFile records a file that has no room for Cleat's mark, so that uninstalling finds it.
func (n *network) recordFile(path string) {
	if path, err := filepath.Abs(path); err == nil {
		n.ledger.NoteShared(ledger.Shared{File: path})
	}
}
