// Package firewalld puts containers' addresses in a zone of firewalld, whose own
// table no other program can edit or overrule.
package firewalld

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/godbus/dbus/v5"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	service = "org.fedoraproject.FirewallD1"
	object  = "/org/fedoraproject/FirewallD1"
	timeout = 30 * time.Second
)

// Backend is the model.Backend for firewalld's runtime configuration.
type Backend struct {
	// Blocks says that firewalld is Running, and filters this host's traffic.
	Blocks bool
	// Owner tells whose a source is, if anybody's: firewalld keeps no comments.
	Owner func(netip.Addr) ledger.Tag
	// Networks returns the sources that are the cluster's.
	Networks func() []netip.Prefix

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

func (b *Backend) call(method string, args ...any) *dbus.Call {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return b.bus.Object(service, object).CallWithContext(ctx, service+".zone."+method, dbus.FlagNoAutoStart, args...)
}

// Render implements model.Backend.
func (b *Backend) Render(rules model.Rules) (items []model.Item) {
	if forward := rules.Forward; forward != nil && forward.Zone != "" && b.Blocks {
		for _, address := range forward.Addresses {
			items = append(items, source{forward.Zone, netip.PrefixFrom(address.Addr(), address.Addr().BitLen()), rules.Owner})
		}
	}
	if node := rules.Node; node != nil && node.Forward && b.Blocks {
		for _, network := range node.Networks {
			items = append(items, source{zone: model.DefaultZone, address: network})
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
	if err := b.call("getActiveZones").Store(&zones); err != nil {
		return nil, fmt.Errorf("list firewalld's zones: %w", err)
	}
	networks := sync.OnceValue(b.Networks)
	for zone, members := range zones {
		for _, text := range members["sources"] {
			if address, err := netip.ParsePrefix(text); err == nil && address.IsSingleIP() {
				if owner := b.Owner(address.Addr()); owner != "" {
					items = append(items, source{zone, address, owner})
				}
			} else if err == nil && slices.Contains(networks(), address) {
				// In any other zone it is the administrator's, and as good.
				items = append(items, source{zone: model.DefaultZone, address: address})
			}
		}
	}
	return items, nil
}

// Write implements model.Backend.
func (b *Backend) Write(change model.Change) error {
	var errs []error
	apply := func(method string, items []model.Item, harmless string) {
		for _, s := range model.Only[source](items) {
			switch err := b.call(method, s.zone, s.address.String()).Err; {
			case err == nil, strings.Contains(err.Error(), harmless), s.owner == "" && strings.Contains(err.Error(), "ZONE_CONFLICT"):
			case strings.Contains(err.Error(), "INVALID_ZONE"):
				errs = append(errs, cni.InvalidConfig.Errorf("firewalldZone: firewalld has no zone %.80q; make it, or name another", s.zone))
			default:
				errs = append(errs, fmt.Errorf("firewalld: %s, for %s: %w", method, s, err))
			}
		}
	}
	apply("removeSource", change.Remove, "UNKNOWN_SOURCE")
	apply("addSource", change.Add, "ZONE_ALREADY_SET")
	return errors.Join(errs...)
}
