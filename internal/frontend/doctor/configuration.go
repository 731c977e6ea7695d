package doctor

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/install"
)

func (d *doctor) configuration() {
	const topic = "configuration"
	before := len(d.findings)
	blockingFile := d.primary()
	for _, problem := range d.setup.Problems {
		if blockingFile == "" || problem.File != blockingFile {
			d.add(Problem, topic, "correct the file, or move it out of "+d.setup.ConfDir, "%v", problem)
		}
	}
	for _, network := range d.setup.Networks {
		if network.File == blockingFile {
			continue
		}
		where := network.File + ", network " + network.Name
		if !network.Behind {
			where = network.File
			if d.listKeys(network); network.Marked() {
				d.add(Problem, topic, "save it as UTF-8 with no BOM",
					"%s: it starts with a byte-order mark, which runtimes refuse", where)
			}
		}
		for i, review := range network.Reviews {
			step := network.Plugins[i]
			at := fmt.Sprintf("%s, plugin %s", where, step.Type)
			path, found := program.Find(step.Type, network.BinDirs...)
			if !found {
				d.add(Problem, topic, installAdvice(step.Type, d.setup.BinDir), "%s: it is not in %s", at, d.setup.BinDir)
			}
			switch {
			case review.Err == nil:
			case found && !install.IsCleat(path) && slices.Contains(plugin.Names(), step.Type):
				d.add(Note, topic, "correct that key before you replace the plugin",
					"%s: Cleat's plugin would refuse this: %v", at, review.Err)
			case cni.CodeOf(review.Err) == cni.TryAgainLater:
				d.awaitingAgent(network.Name, fmt.Sprintf("%s: %v", at, review.Err))
			default:
				d.add(Problem, topic, "correct that key; until then every ADD on "+network.Name+" fails", "%s: %v", at, review.Err)
			}
			for _, key := range review.Unknown {
				d.unknownKey(at, key)
			}
			if step.Type == "portmap" && !step.Capabilities["portMappings"] &&
				!strings.Contains(string(step.Raw), "runtimeConfig") {
				d.add(Problem, topic, `add "capabilities": {"portMappings": true}`, "%s: the runtime will send it no ports", at)
			}
		}
	}
	if len(d.findings) > before {
		return
	}
	if len(d.setup.Networks) == 0 {
		d.add(Note, topic, "if the runtime's networks are elsewhere, name the directory with --conf-dir", "%s has no networks", d.setup.ConfDir)
	} else {
		d.add(OK, topic, "", "%s in %s, with no errors", count(len(d.setup.Networks), "network"), d.setup.ConfDir)
	}
}

func installAdvice(name, binDir string) string {
	if slices.Contains(plugin.Names(), name) {
		return "cleat install --bin-dir " + binDir + "; add --replace if the reference plugins are there"
	} else if meant := plugin.Nearest(name, plugin.Names()); meant != "" {
		return fmt.Sprintf("write %q, or install that plugin", meant)
	}
	return "install that plugin, or name the runtime's directory with --bin-dir"
}

func (d *doctor) unknownKey(at string, key cniconf.UnknownKey) {
	if key.Meant != "" {
		d.add(Problem, "configuration", fmt.Sprintf("write %q", key.Meant), "%s: %s looks misspelt, and is ignored", at, key.Path)
	} else {
		d.add(Note, "configuration", "remove it, or move it to where it belongs", "%s: %s has no effect", at, key.Path)
	}
}

// listKeys looks for misspelt top-level keys in a configuration list. It does not report other unknown keys, because
// runtimes keep keys of their own there.
func (d *doctor) listKeys(network cniconf.Network) {
	known := []string{"name", "cniVersion", "cniVersions", "disableCheck", "disableGC", "loadOnlyInlinedPlugins", "plugins"}
	var keys map[string]json.RawMessage
	if json.Unmarshal(readFile(network.File), &keys) != nil || !strings.HasSuffix(network.File, ".conflist") {
		return
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if meant := plugin.Nearest(key, known); meant != "" && !strings.EqualFold(meant, key) {
			d.unknownKey(network.File, cniconf.UnknownKey{Path: key, Meant: meant})
		}
	}
}

func readFile(path string) []byte {
	data, _ := os.ReadFile(path)
	return bom.Trim(data)
}

// nearlyFull is the percentage of use from which an address range or the conntrack table is reported.
const nearlyFull = 80

// tinyRangeSize is the largest size at which a range cannot be nearly full without being completely full.
const tinyRangeSize = 4

func (d *doctor) ranges() {
	owners := map[netip.Prefix]string{}
	for _, network := range d.setup.Networks {
		for _, review := range network.Reviews {
			if review.Err != nil || len(review.Sets) == 0 {
				continue
			}
			for _, set := range review.Sets {
				if other := owners[set[0].Subnet]; other != "" && other != network.Name && review.Routes {
					d.add(Note, "addresses", "if both are in use, give one another subnet", "networks %s and %s both have %s", other, network.Name, set[0].Subnet)
				}
				owners[set[0].Subnet] = network.Name
				used, size, err := d.engine.Usage(review.Request, set)
				if d.failed("addresses", err) {
					continue
				}
				// A range of one address is the usual way to give a container a fixed address. A range of a few
				// addresses is probably sized on purpose too.
				level, state := Problem, "nearly full"
				if used >= size {
					state = "full"
				}
				if size <= tinyRangeSize {
					level = Note
				}
				if size != 1 && 100*used >= nearlyFull*size {
					d.add(level, "addresses", "run `cleat gc` if some holders are dead; otherwise widen the range or add one",
						"network %s is %s: %d of the %d addresses in %s are leased", network.Name, state, used, size, set)
				} else {
					d.add(OK, "addresses", "", "network %s has %s in %s", network.Name, count(used, "lease"), set)
				}
			}
		}
	}
}

// primary checks that the runtime loads the cluster's network first. It does so only if an agent has written a network
// file for the runtime. It returns the file that is in the way, if any.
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
