// Package conflist loads CNI configuration lists and runs them as a runtime does.
//
// Results, errors and the plugin protocol are the CNI library's. The loops are
// not libcni's, which stop at the first failed DEL, never roll back, and round
// large numbers in a configuration.
package conflist

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/version"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/cni"
)

// List is a network's configuration. Its JSON is a complete list, drop-ins
// included, that Parse and libcni both read.
type List struct {
	Name         string   `json:"name"`
	Version      string   `json:"cniVersion"`
	DisableCheck bool     `json:"disableCheck,omitempty"`
	DisableGC    bool     `json:"disableGC,omitempty"`
	Plugins      []Plugin `json:"plugins"`
}

// Plugin is one step of a list.
type Plugin struct {
	Type         string
	Capabilities map[string]bool
	// Raw is the plugin's object as it was written.
	Raw json.RawMessage
}

// MarshalJSON returns Raw.
func (p Plugin) MarshalJSON() ([]byte, error) { return p.Raw, nil }

// MarshalJSON marks the list as complete, so that nobody appends the drop-ins again.
func (l *List) MarshalJSON() ([]byte, error) {
	type plain List
	return json.Marshal(struct {
		*plain
		Complete bool `json:"loadOnlyInlinedPlugins"`
	}{(*plain)(l), true})
}

// Since reports whether the list's version is at least v.
func (l *List) Since(v string) bool {
	since, _ := version.GreaterThanOrEqualTo(l.Version, v) // The version was validated when the list was parsed.
	return since
}

// Parse reads a configuration list, or a single plugin's configuration as a list of one. It does not load drop-ins.
func Parse(data []byte) (*List, error) {
	parse, err := parserFor(data)
	if err != nil {
		return nil, err
	}
	list, _, err := parse(data)
	if err != nil {
		return nil, err
	}
	return list, list.validate()
}

// ParseNamed is Parse for a configuration that gets the name given if it has none.
func ParseNamed(data []byte, name string) (*List, error) {
	var keys cni.Object
	if err := decode(data, &keys); err != nil {
		return nil, err
	} else if own := keys.Get("name"); own != nil && string(own) != `""` {
		return Parse(data)
	}
	keys = keys.Clone()
	keys.Set("name", name)
	return Parse(cni.JSON(keys))
}

// parser parses one form of configuration, and reports whether the list accepts drop-ins.
type parser func(data []byte) (list *List, dropIns bool, err error)

func parserFor(data []byte) (parser, error) {
	var shape struct{ Type, Plugins json.RawMessage }
	if err := decode(data, &shape); err != nil {
		return nil, err
	} else if shape.Type != nil && shape.Plugins == nil {
		return parseSingle, nil
	}
	return parseList, nil
}

// IsMultus reports whether the list has one of Multus's types.
func (l *List) IsMultus() bool {
	return slices.ContainsFunc(l.Plugins, func(p Plugin) bool { return p.Type == "multus" || p.Type == "multus-shim" })
}

func (l *List) validate() error {
	if !validName(l.Name) {
		return fmt.Errorf(`"name" is %.80q; %s`, l.Name, nameRule)
	}
	if _, _, _, err := version.ParseVersion(l.Version); err != nil {
		return fmt.Errorf(`"cniVersion": %w`, err)
	}
	if len(l.Plugins) == 0 {
		return errors.New(`it has no plugins; list them under "plugins"`)
	}
	return nil
}

func parseList(data []byte) (list *List, dropIns bool, err error) {
	var keys struct {
		Name        *string      `json:"name"`
		CNIVersion  string       `json:"cniVersion"`
		CNIVersions []string     `json:"cniVersions"`
		Plugins     []pluginKeys `json:"plugins"`

		DisableCheck, DisableGC, LoadOnlyInlinedPlugins looseBool
	}
	var raw struct{ Plugins []json.RawMessage }
	if err := cmp.Or(decode(data, &keys), decode(data, &raw)); err != nil {
		return nil, false, err
	} else if keys.Name == nil {
		return nil, false, errors.New(`"name" is missing`)
	}
	list = &List{Name: *keys.Name, DisableCheck: bool(keys.DisableCheck), DisableGC: bool(keys.DisableGC)}
	if list.Version, err = pickVersion(keys.CNIVersion, keys.CNIVersions); err != nil {
		return nil, false, err
	}
	for i, entry := range keys.Plugins {
		plugin, err := entry.plugin(raw.Plugins[i])
		if err != nil {
			return nil, false, fmt.Errorf("plugins[%d]: %w", i, err)
		}
		list.Plugins = append(list.Plugins, plugin)
	}
	return list, !bool(keys.LoadOnlyInlinedPlugins), nil
}

func parseSingle(data []byte) (list *List, dropIns bool, err error) {
	var keys struct {
		pluginKeys
		Name       string          `json:"name"`
		CNIVersion string          `json:"cniVersion"`
		Plugins    json.RawMessage `json:"plugins"`
	}
	if err := decode(data, &keys); err != nil {
		return nil, false, err
	} else if keys.Type == "" && keys.Plugins != nil {
		return nil, false, errors.New(`it is a list of plugins; give it the extension .conflist`)
	}
	plugin, err := keys.plugin(bytes.TrimSpace(bom.Trim(data)))
	if err != nil {
		return nil, false, err
	}
	return &List{Name: keys.Name, Version: keys.CNIVersion, Plugins: []Plugin{plugin}}, false, nil
}

type pluginKeys struct {
	Type         string          `json:"type"`
	Capabilities map[string]bool `json:"capabilities"`
}

func (k pluginKeys) plugin(raw []byte) (Plugin, error) {
	if k.Type == "" {
		return Plugin{}, errors.New(`"type" is missing`)
	} else if strings.Contains(k.Type, "/") {
		return Plugin{}, fmt.Errorf(`"type" is %.80q; give a plugin's name, not a path`, k.Type)
	}
	return Plugin{k.Type, k.Capabilities, raw}, nil
}

// pickVersion returns the highest version on offer that the CNI library speaks.
func pickVersion(single string, offered []string) (string, error) {
	best := ""
	for _, v := range append(offered, single) {
		tooNew, err := version.GreaterThan(v, version.Current())
		if err != nil {
			return "", fmt.Errorf("CNI version %.40q: %w", v, err)
		}
		if higher, _ := version.GreaterThan(v, best); !tooNew && (higher || best == "") {
			best = v
		}
	}
	return cmp.Or(best, single), nil
}

// looseBool also takes "true" and "false" in quotes and in any case, as libcni does.
type looseBool bool

func (b *looseBool) UnmarshalJSON(text []byte) error {
	switch strings.ToLower(strings.Trim(string(text), `"`)) {
	case "true":
		*b = true
	case "false":
		*b = false
	default:
		return fmt.Errorf("disableCheck, disableGC and loadOnlyInlinedPlugins take true or false, not %.40s", text)
	}
	return nil
}
