package calico

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"

	"github.com/cleatnet/cleat/internal/base/selector"
)

// Felix is the spec of a FelixConfiguration. It keeps every key, since each feature reads its own, and the preflight names
// those that none does.
type Felix map[string]json.RawMessage

// FelixFor merges the FelixConfigurations that apply to a node: "default", then one that selects the node, then the node's own.
func FelixFor(all []Object[Felix], node *Node) Felix {
	var global, selecting, own Felix
	for _, one := range all {
		var scope struct{ NodeSelector *selector.Selector }
		switch {
		case one.Meta.Name == "default":
			global = one.Spec
		case one.Meta.Name == "node."+node.Name:
			own = one.Spec
		case selecting == nil && one.Spec.Decode(&scope) == nil && scope.NodeSelector != nil && scope.NodeSelector.Matches(node.Labels):
			selecting = one.Spec
		}
	}
	merged := Felix{}
	for _, layer := range []Felix{global, selecting, own} {
		maps.Copy(merged, layer)
	}
	return merged
}

// Decode sets the fields of a struct that have a key. It goes on after a bad value.
func (f Felix) Decode(settings any) (err error) {
	for key, value := range f {
		one, _ := json.Marshal(Felix{key: value}) // The value has been read as JSON.
		if keyErr := json.Unmarshal(one, settings); keyErr != nil {
			err = errors.Join(err, fmt.Errorf("FelixConfiguration's %s: %w", key, keyErr))
		}
	}
	return err
}
