package uninstall

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ownKey is one that the plugins which Cleat replaces would ignore without a word.
type ownKey struct {
	name  string
	types []string
	loss  string
	// restricts says that ports are open to everybody without it.
	restricts bool
}

const opened = "would publish the ports to everybody"

var ownKeys = []ownKey{
	{"allowedSources", []string{"portmap"}, opened, true},
	{"allowedSourcesByPort", []string{"portmap"}, opened, true},
	{"portRanges", []string{"portmap"}, "would publish only the ports that the runtime names", false},
	{"ipMasqExempt", []string{"bridge", "ptp", "flannel"}, "would masquerade toward those destinations too", false},
}

// planLosses tells what the plugins that come back cannot do. A handover, after which
// containers go on starting, is refused if it would open a restricted port.
func planLosses(engine *attach.Engine, binDir, confDir string, handover bool) (notes []attach.Action, err error) {
	comesBack := func(plugin string) bool {
		_, err := os.Lstat(filepath.Join(binDir, install.KeptDir, plugin))
		return err == nil
	}
	networks, _ := conflist.LoadDir(confDir) // No runtime runs what cannot be read.
	for _, network := range networks {
		for _, object := range objectsIn(cni.JSON(network.Plugins)) {
			plugin := "bridge" // That is what flannel's delegate is by default.
			_ = json.Unmarshal(object.Get("type"), &plugin)
			for _, key := range ownKeys {
				if object.Get(key.name) == nil || !slices.Contains(key.types, plugin) || !comesBack(plugin) {
					continue
				}
				fact := fmt.Sprintf("%s has %s, which the old %s ignores: it %s", network.File, key.name, plugin, key.loss)
				if key.restricts && handover {
					return nil, fmt.Errorf("%s; put conditionsV4 and conditionsV6 in its place first, or remove it", fact)
				}
				notes = append(notes, attach.Action{Text: "warn that " + fact})
			}
		}
	}
	if !handover || !comesBack("portmap") {
		return notes, nil
	}
	// Their configuration may be anywhere, and a runtime can ask for these by itself.
	summaries, err := engine.List()
	for _, summary := range summaries {
		i := slices.IndexFunc(summary.Ports, func(m ledger.Mapping) bool { return len(m.Sources) > 0 })
		loss := opened
		if i < 0 {
			i, loss = slices.IndexFunc(summary.Ports, ledger.Mapping.IsRange), "cannot publish a range"
		}
		if i >= 0 && summary.State != reclaim.Dead && slices.ContainsFunc(summary.Record.Steps, func(step ledger.Step) bool {
			return step.Plugin == "portmap"
		}) {
			notes = append(notes, attach.Action{Text: fmt.Sprintf("warn that %s keeps %s as it is only while it runs: the old portmap %s",
				summary.Record, summary.Ports[i], loss)})
		}
	}
	return notes, err
}

// objectsIn returns every object in a value, however deep, as multus holds whole networks.
func objectsIn(value json.RawMessage) (objects []cni.Object) {
	var object cni.Object
	var children []json.RawMessage
	if json.Unmarshal(value, &object) == nil && object != nil {
		objects = append(objects, object)
		for _, key := range slices.Sorted(maps.Keys(object)) {
			children = append(children, object[key])
		}
	} else {
		_ = json.Unmarshal(value, &children) // Anything but a list has none.
	}
	for _, child := range children {
		objects = append(objects, objectsIn(child)...)
	}
	return objects
}
