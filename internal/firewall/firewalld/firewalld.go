// Package firewalld puts containers' addresses and the pod network in zones of firewalld, whose own
// table no other program can edit or overrule.
package firewalld

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/godbus/dbus/v5"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	service      = "org.fedoraproject.FirewallD1"
	object       = "/org/fedoraproject/FirewallD1"
	configObject = object + "/config"
	timeout      = 30 * time.Second
)

// Backend is the model.Backend for firewalld's runtime configuration.
type Backend struct {
	// Blocks says that firewalld is Running, and filters this host's traffic.
	Blocks bool
	// Owner tells whose a source is, if anybody's: firewalld keeps no comments.
	Owner func(netip.Addr) ledger.Tag

	bus *dbus.Conn
}

type source struct {
	zone    string
	address netip.Prefix
	owner   ledger.Tag
}

func (s source) Label() model.Label {
	return model.Label{Key: "source " + s.address.String(), Value: s.zone, Owner: s.owner}
}

func (s source) String() string { return fmt.Sprintf("source %s in zone %s", s.address, s.zone) }

// Running reports whether firewalld is on the system bus.
func (b *Backend) Running() (running bool) {
	if b.bus == nil {
		bus, err := dbus.ConnectSystemBus()
		if err != nil {
			return false
		}
		b.bus = bus
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return b.bus.BusObject().CallWithContext(ctx, "org.freedesktop.DBus.NameHasOwner", 0, service).Store(&running) == nil && running
}

// Close leaves the bus.
func (b *Backend) Close() {
	if b.bus != nil {
		_ = b.bus.Close()
	}
}

func (b *Backend) call(path dbus.ObjectPath, method string, args ...any) *dbus.Call {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return b.bus.Object(service, path).CallWithContext(ctx, method, dbus.FlagNoAutoStart, args...)
}

// ask calls one of firewalld's methods, and stores its answer in result unless that is nil.
func (b *Backend) ask(path dbus.ObjectPath, method string, result any, args ...any) error {
	call := b.call(path, service+"."+method, args...)
	err := call.Err
	if result != nil {
		err = call.Store(result)
	}
	if err != nil {
		return fmt.Errorf("firewalld: %s: %w", method, err)
	}
	return nil
}

func (b *Backend) property(path dbus.ObjectPath, of, name string, value *dbus.Variant) error {
	if err := b.call(path, "org.freedesktop.DBus.Properties.Get", of, name).Store(value); err != nil {
		return fmt.Errorf("firewalld: read %s: %w", name, err)
	}
	return nil
}

// lists reports whether a method's list of names has this one. firewalld logs an error
// for each question about an object that it lacks, so this comes before those.
func (b *Backend) lists(path dbus.ObjectPath, method, name string) (bool, error) {
	var names []string
	err := b.ask(path, method, &names)
	return slices.Contains(names, name), unlessAbsent(err)
}

// says reports whether an error has one of firewalld's codes, which are only in its text.
func says(err error, codes ...string) bool {
	return err != nil && slices.ContainsFunc(codes, func(code string) bool { return strings.Contains(err.Error(), code) })
}

func isUnknownMethod(err error) bool {
	refusal, ok := errors.AsType[dbus.Error](err)
	return ok && refusal.Name == "org.freedesktop.DBus.Error.UnknownMethod"
}

// unlessAbsent drops the error for an object that firewalld lacks, or is too old to know.
func unlessAbsent(err error) error {
	if says(err, "INVALID_ZONE", "INVALID_POLICY", "INVALID_IPSET") || isUnknownMethod(err) {
		return nil
	}
	return err
}

// Render implements model.Backend.
func (b *Backend) Render(rules model.Rules) (items []model.Item) {
	if forward := rules.Forward; forward != nil && forward.Zone != "" && b.Blocks {
		for _, address := range forward.Addresses {
			items = append(items, source{forward.Zone, netip.PrefixFrom(address.Addr(), address.Addr().BitLen()), rules.Owner})
		}
	}
	return items
}

// Read implements model.Backend.
func (b *Backend) Read() (items []model.Item, err error) {
	if !b.Blocks {
		return nil, nil
	}
	var zones map[string]map[string][]string
	if err := b.ask(object, "zone.getActiveZones", &zones); err != nil {
		return nil, err
	}
	for zone, members := range zones {
		for _, text := range members["sources"] {
			if address, err := netip.ParsePrefix(text); err == nil && address.IsSingleIP() {
				if owner := b.Owner(address.Addr()); owner != "" {
					items = append(items, source{zone, address, owner})
				}
			}
		}
	}
	return items, nil
}

// Write implements model.Backend.
func (b *Backend) Write(change model.Change) error {
	var errs []error
	apply := func(method string, items []model.Item, harmless ...string) {
		for _, s := range model.Only[source](items) {
			switch err := b.ask(object, "zone."+method, nil, s.zone, s.address.String()); {
			case err == nil, says(err, harmless...):
			case says(err, "INVALID_ZONE"):
				errs = append(errs, cni.InvalidConfig.Errorf("firewalldZone: firewalld has no zone %.80q; make it, or name another", s.zone))
			default:
				errs = append(errs, fmt.Errorf("%s: %w", s, err))
			}
		}
	}
	// firewalld cannot find its own rules once nft has loaded a saved ruleset over them. The reload that it then needs drops the source.
	apply("removeSource", change.Remove, "UNKNOWN_SOURCE", "COMMAND_FAILED")
	apply("addSource", change.Add, "ZONE_ALREADY_SET")
	return errors.Join(errs...)
}
