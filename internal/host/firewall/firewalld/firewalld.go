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

	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	service      = "org.fedoraproject.FirewallD1"
	object       = "/org/fedoraproject/FirewallD1"
	configObject = object + "/config"
	timeout      = 30 * time.Second
)

// Backend is the model.Backend for containers' sources in firewalld.
type Backend struct {
	// Blocks says that firewalld is Running, and filters this host's traffic.
	Blocks bool
	// Owner tells whose a source is, if anybody's, where no rich rule does.
	Owner func(netip.Addr) ledger.Tag

	bus *dbus.Conn
}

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

// lists reports whether a method's list of names includes name. Callers check this first, because firewalld logs an error for
// each question about an object that it lacks.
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
