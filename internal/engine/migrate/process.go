package migrate

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// process is one of the host's.
type process struct {
	dir string
	// name is the kernel's, which has at most 15 bytes.
	name string
}

func (p process) args() []string {
	text, _ := os.ReadFile(p.dir + "/cmdline")
	return strings.Split(string(text), "\x00")
}

func (p process) isBIRD() bool { return p.name == "bird" || p.name == "bird6" }

// isComponent recognises the parts of Calico from 3.33 on, which are all one program. So are its plugin, Typha and its
// controllers, which may share the host's network and are no part of calico-node.
func (p process) isComponent(names ...string) bool {
	if p.name != "calico" {
		return false
	}
	args := p.args()
	return len(args) > 2 && args[1] == "component" && slices.Contains(names, args[2])
}

// isCalicoBGP recognises calico-node's BIRD, and confd, which configures that before it can start.
func (p process) isCalicoBGP() bool {
	return p.isComponent("confd") || p.name == "calico-node" && slices.Contains(p.args(), "-confd") ||
		p.isBIRD() && slices.ContainsFunc(p.args(), func(arg string) bool { return strings.HasPrefix(arg, "/etc/calico/confd/") })
}

// isCalicoNode recognises the processes of a calico-node pod, with those of the container that installs its plugins.
func (p process) isCalicoNode() bool {
	return p.name == "calico-node" || p.name == "calico-felix" || p.isComponent("felix", "node", "cni") || p.isCalicoBGP() ||
		p.name == "install" && p.args()[0] == "/opt/cni/bin/install"
}

// CalicoNodeRuns reports whether calico-node is in the caller's network namespace.
func CalicoNodeRuns() bool { return runsHere(process.isCalicoNode) }

// runsHere reports whether another process in the caller's network namespace passes a test.
func runsHere(test func(process) bool) bool {
	own, _ := os.Stat("/proc/thread-self/ns/net")
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	return slices.ContainsFunc(dirs, func(dir string) bool {
		name, _ := os.ReadFile(dir + "/comm")
		if !test(process{dir, strings.TrimSpace(string(name))}) {
			return false
		}
		// Cleat's agent may itself be installed under such a name.
		other, _ := os.Stat(dir + "/ns/net")
		self, _ := os.Readlink("/proc/self")
		return os.SameFile(own, other) && filepath.Base(dir) != self
	})
}
