package doctor

import (
	"os"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/host/install"
)

// packagedDirs are where distributions put the reference plugins.
var packagedDirs = []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"}

// installation reports Cleat's plugins that an upgrade of the reference plugins' package has overwritten, or will
// overwrite.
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
			d.add(Problem, topic, fix,
				"another package's %s has overwritten Cleat's in %s, probably in an upgrade", strings.Join(names, ", "), dir)
		} else if !install.HasReplaced(dir) {
			continue
		} else if exposed, err := install.Undiverted(dir); !d.failed(topic, err) && len(exposed) > 0 {
			d.add(Note, topic, fix, "%s belongs to a package, whose next upgrade will overwrite Cleat's plugins", dir)
		}
	}
}

// healing notes that no agent is running on a host with systemd, where one runs by default. On a cluster's node, that
// has already been reported as a problem.
func (d *doctor) healing() {
	if d.agentRuns || !d.engine.Ledger.UsedFirewall() ||
		slices.ContainsFunc(d.findings, func(f Finding) bool { return f.Topic == "agent" }) {
		return
	}
	if _, err := install.FindService(); err == nil {
		d.add(Note, "agent", "run `cleat install` again, which starts "+install.Unit,
			"no agent runs, so healing is off: after a firewall reload, ports stay closed until the next ADD or `cleat repair`")
	}
}
