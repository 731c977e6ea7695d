package podnetwork

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/host/install"
)

// Conflist is the file that tells the runtime of the pod network.
type Conflist struct {
	// Examine tells whether the runtime's first network is the pod network.
	Examine cniconf.Examiner
	// otherPrimary is the file that was last found in place of the agent's.
	otherPrimary string
}

// Keep writes the file if the flags ask for one, and then fails unless the runtime puts pods on the agent's network.
// subnets are the node's.
func (c *Conflist) Keep(options *agent.Options, content string, subnets []netip.Prefix) error {
	if !options.Network.WriteConflist {
		return nil
	} else if err := c.write(options, content); err != nil {
		return err
	} else if err := cniconf.CheckPrimary(options.Runtime(), subnets, c.Examine); err != nil {
		return fmt.Errorf("%w; correct that file, or move it out of %s", err, options.ConfDir)
	}
	return nil
}

// write does nothing if the runtime has a network for pods already. Multus's file does not count as one, since it only runs
// another network.
func (c *Conflist) write(options *agent.Options, content string) error {
	path := filepath.Join(options.ConfDir, install.Conflist)
	if !install.WrittenByAgent(path) {
		other, _ := options.Runtime().FirstBut(func(network conflist.Network) bool { return network.IsMultus() })
		if other != nil && other.ForPods() {
			// That is no fault in itself. Keep fails if the network is not Cleat's.
			if other.File != c.otherPrimary {
				slog.Info("not writing " + path + ", since the node has the primary network " + other.File)
				c.otherPrimary = other.File
			}
			return nil
		} else if info, err := os.Lstat(path); err == nil && info.Size() > 0 {
			return nil // The file is the operator's, even if it is broken. An empty one may be ours, after a power cut.
		}
	}
	return agent.WriteFile(path, []byte(content), 0o644)
}
