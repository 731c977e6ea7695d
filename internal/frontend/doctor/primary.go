package doctor

import (
	"path/filepath"

	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/install"
)

// primary speaks only where an agent has written a network for the runtime. It returns the file that it has found in the way, if any.
func (d *doctor) primary() (file string) {
	node, _ := d.engine.Ledger.Node()
	if node == nil || !install.WrittenByAgent(filepath.Join(d.setup.ConfDir, install.Conflist)) {
		return ""
	}
	runtime := conflist.FindRuntime(d.setup.ConfDir, d.setup.BinDir, nil)
	err := cniconf.CheckPrimary(runtime, node.Subnets, plugin.Examine)
	if err == nil {
		return ""
	} else if first, problem := runtime.First(); problem != nil {
		file = problem.File
	} else if first != nil {
		file = first.File
	}
	fix := "correct that file"
	for _, network := range d.setup.Networks {
		if step := network.Plugins[0]; network.File == file && step.MissingFrom(network.BinDirs...) {
			fix = installAdvice(step.Type, d.setup.BinDir)
		}
	}
	d.add(Problem, "configuration", "move that file out of "+d.setup.ConfDir+"; or else: "+fix, "%v", err)
	return file
}
