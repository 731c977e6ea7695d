package firewalld

import (
	"maps"
	"reflect"
	"slices"

	"github.com/godbus/dbus/v5"

	"github.com/cleatnet/cleat/internal/kernel"
)

// settings are those of a zone or a policy. firewalld leaves out what is empty, and a change leaves alone what it omits.
type settings map[string]dbus.Variant

const (
	accept      = "ACCEPT"
	zoneSources = "sources"
	zoneRules   = "rules_str"
	policyRules = "rich_rules"
)

type port struct{ Number, Protocol string }

type forwardPort struct{ Number, Protocol, ToPort, ToAddress string }

func (s settings) text(key string) string {
	text, _ := s[key].Value().(string)
	return text
}

func (s settings) list(key string) []string {
	list, _ := s[key].Value().([]string)
	return slices.Clone(list)
}

func (s settings) ports(key string) []port { return structs[port](s[key]) }

func structs[T any](value dbus.Variant) (all []T) {
	if value.Value() != nil {
		_ = value.Store(&all) // A value of another shape has none.
	}
	return all
}

// undoing returns the change that makes now into s again.
func (s settings) undoing(now settings) settings {
	change, all := settings{}, maps.Clone(now)
	maps.Copy(all, s)
	for key, value := range all {
		if reflect.DeepEqual(s[key], now[key]) {
			continue
		}
		// The library reads a struct as a list, and would send it back as one.
		switch value.Value().(type) {
		case []string:
			change[key] = dbus.MakeVariant(s.list(key))
		case bool:
			change[key] = dbus.MakeVariant(s[key].Value() == true)
		case [][]any:
			if change[key] = dbus.MakeVariant(s.ports(key)); key == "forward_ports" {
				change[key] = dbus.MakeVariant(structs[forwardPort](s[key]))
			}
		}
	}
	return change
}

// editable is a zone or a policy, in the runtime or in the permanent configuration.
type editable struct {
	bus      *Backend
	path     dbus.ObjectPath
	get, set string
	// name is the first argument of both methods, unless the path says it.
	name []any
}

func (b *Backend) runtimeZone(name string) editable {
	return editable{b, object, "zone.getZoneSettings2", "zone.setZoneSettings2", []any{name}}
}

func (b *Backend) runtimePolicy(name string) editable {
	return editable{b, object, "policy.getPolicySettings", "policy.setPolicySettings", []any{name}}
}

func (b *Backend) permanentZone(path dbus.ObjectPath) editable {
	return editable{b, path, "config.zone.getSettings2", "config.zone.update2", nil}
}

func (b *Backend) permanentPolicy(path dbus.ObjectPath) editable {
	return editable{b, path, "config.policy.getSettings", "config.policy.update", nil}
}

func (e editable) read() (s settings, _ error) {
	err := e.bus.ask(e.path, e.get, &s, e.name...)
	return s, err
}

func (e editable) write(change settings) error {
	if len(change) == 0 {
		return nil
	}
	return e.bus.ask(e.path, e.set, nil, append(slices.Clone(e.name), change)...)
}

// setList makes a list hold want. It adds before it removes, so nothing is left out for a moment.
func (e editable) setList(key string, want []string) error {
	return e.setListAround(key, want, nil, nil)
}

// setListAround also has the list hold extra while meanwhile runs.
func (e editable) setListAround(key string, want, extra []string, meanwhile func() error) error {
	now, err := e.read()
	if err != nil {
		return err
	}
	have := now.list(key)
	if add, _ := kernel.Difference(have, slices.Concat(want, extra)); len(add) > 0 {
		have = append(have, add...)
		err = e.write(settings{key: dbus.MakeVariant(have)})
	}
	if err == nil && meanwhile != nil {
		err = meanwhile()
	}
	if _, remove := kernel.Difference(have, want); err == nil && len(remove) > 0 {
		err = e.write(settings{key: dbus.MakeVariant(want)})
	}
	return err
}
