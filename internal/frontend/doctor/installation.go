package doctor

import (
	"os"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/host/install"
)

// packagedDirs are where distributions put the reference plugins.
var packagedDirs = []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"}

// installation finds plugins that an upgrade of their package has taken back from Cleat, or will.
func (d *doctor) installation() {
	const topic = "installation"
	var seen []os.FileInfo
	for _, dir := range append([]string{d.setup.BinDir}, packagedDirs...) {
		info, err := os.Stat(dir)
		if err != nil || slices.ContainsFunc(seen, func(other os.FileInfo) bool { return os.SameFile(info, other) }) {
			continue
		}
		seen = append(seen, info)
		fix := "cleat install --replace --bin-dir " + dir
		if names := install.Overwritten(dir); len(names) > 0 {
			d.add(Problem, topic, fix, "another maker's %s has taken the place of Cleat's in %s, as after an upgrade of its package", strings.Join(names, ", "), dir)
		} else if !install.HasReplaced(dir) {
			continue
		} else if exposed, err := install.Undiverted(dir); !d.failed(topic, err) && len(exposed) > 0 {
			d.add(Note, topic, fix, "%s belongs to a package, whose next upgrade will overwrite Cleat's plugins", dir)
		}
	}
}

// healing says when systemd does not run the agent, as it does by default. A node of a cluster has a problem of its own for that.
func (d *doctor) healing() {
	if d.agentRuns || !d.engine.Ledger.UsedFirewall() || slices.ContainsFunc(d.findings, func(f Finding) bool { return f.Topic == "agent" }) {
		return
	}
	if _, err := install.FindService(); err == nil {
		d.add(Note, "agent", "run `cleat install` again, which starts "+install.Unit,
			"no agent runs, so nothing heals: after a firewall reload, ports stay closed until the next ADD or `cleat repair`")
	}
}
