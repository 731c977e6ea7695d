package firewalld

import (
	"errors"
	"slices"

	"github.com/godbus/dbus/v5"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

const (
	accept = "ACCEPT"
	// noTimeout makes a rich rule last.
	noTimeout = int32(0)
)

type port struct{ Number, Protocol string }

// settings are a zone's, in the form that every release takes.
type settings struct {
	Version, Short, Description string
	Unused                      bool
	Target                      string
	Services                    []string
	Ports                       []port
	ICMPBlocks                  []string
	Masquerade                  bool
	ForwardPorts                []struct{ Number, Protocol, ToPort, ToAddress string }
	Interfaces, Sources         []string
	Rules, Protocols            []string
	SourcePorts                 []port
	ICMPBlockInversion          bool
}

// zone is one of the runtime configuration, or of the permanent one if it has a path.
type zone struct {
	bus  *Backend
	name string
	path dbus.ObjectPath
	settings
}

func (b *Backend) runtimeZone(name string) (*zone, error) {
	z := &zone{bus: b, name: name}
	return z, b.ask(object, "getZoneSettings", &z.settings, name)
}

// permanentZone has no settings if there is none of that name.
func (b *Backend) permanentZone(name string) (z *zone, err error) {
	z = &zone{bus: b, name: name}
	if z.path, err = b.find(permanent{kind: "Zone", name: name}); z.path != "" {
		err = b.ask(z.path, "config.zone.getSettings", &z.settings)
	}
	return z, err
}

func (z *zone) setSources(want []string) error { return z.set("Source", &z.Sources, want) }

func (z *zone) setRules(want []string) error { return z.set("RichRule", &z.Rules, want, noTimeout) }

// set makes a list hold want. It adds before it removes, so nothing is left out for a moment.
func (z *zone) set(kind string, have *[]string, want []string, more ...any) (err error) {
	add, remove := kernel.Difference(*have, want)
	if *have = slices.Clone(want); z.path != "" && len(add)+len(remove) > 0 {
		return z.bus.ask(z.path, "config.zone.set"+kind+"s", nil, want)
	}
	for _, item := range add {
		err = errors.Join(err, z.bus.ask(object, "zone.add"+kind, nil, append([]any{z.name, item}, more...)...))
	}
	for _, item := range remove {
		err = errors.Join(err, z.bus.ask(object, "zone.remove"+kind, nil, z.name, item))
	}
	return err
}

// policySettings are a policy's. firewalld leaves out what is empty, and a change leaves alone what it omits.
type policySettings map[string]dbus.Variant

// setPolicyRules takes the methods of the runtime configuration with the policy's name, or those of the permanent one.
func (b *Backend) setPolicyRules(want []string, path dbus.ObjectPath, get, set string, name ...any) error {
	const key = "rich_rules"
	var now policySettings
	if err := b.ask(path, get, &now, name...); err != nil {
		return err
	}
	have, _ := now[key].Value().([]string)
	if add, remove := kernel.Difference(have, want); len(add)+len(remove) == 0 {
		return nil
	}
	return b.ask(path, set, nil, append(name, policySettings{key: dbus.MakeVariant(want)})...)
}
