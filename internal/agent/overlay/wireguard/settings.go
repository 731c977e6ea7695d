package wireguard

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// mode says which underlay carries the pods' packets. Every mode but separate has one device for both families.
type mode string

const (
	separate mode = "separate"
	overIPv4 mode = "ipv4"
	overIPv6 mode = "ipv6"
	auto     mode = "auto"
)

// settings are the back end's keys.
type settings struct {
	mode         mode
	ports        kernel.PerFamily[uint16]
	mtu          uint16
	peerSettings peerSettings
}

// peerSettings are the same for every peer. To WireGuard, a PSK of zeros means none.
type peerSettings struct {
	psk       wgtypes.Key
	keepalive time.Duration
}

func parseSettings(data []byte) (settings, error) {
	var keys struct {
		ListenPort, ListenPortV6, MTU, PersistentKeepaliveInterval uint16
		PSK, Mode                                                  string
	}
	if err := cluster.Decode("Backend.", data, &keys); err != nil {
		return settings{}, err
	}
	s := settings{
		mode:         cmp.Or(mode(strings.ToLower(keys.Mode)), separate),
		ports:        kernel.PerFamily[uint16]{V4: cmp.Or(keys.ListenPort, 51820), V6: cmp.Or(keys.ListenPortV6, 51821)},
		mtu:          keys.MTU,
		peerSettings: peerSettings{keepalive: time.Duration(keys.PersistentKeepaliveInterval) * time.Second},
	}
	if !slices.Contains([]mode{separate, overIPv4, overIPv6, auto}, s.mode) {
		return settings{}, cluster.Errorf("Backend.Mode", "%.20q is not one of separate, ipv4, ipv6 and auto", keys.Mode)
	}
	if keys.PSK != "" {
		var err error
		if s.peerSettings.psk, err = wgtypes.ParseKey(strings.TrimSpace(keys.PSK)); err != nil {
			return settings{}, cluster.Errorf("Backend.PSK", "it is not 32 bytes in base64; make one with `wg genpsk`")
		}
	}
	return s, nil
}

// check refuses settings that cannot serve pods of these families.
func (s settings) check(families []kernel.Family) error {
	if s.mode == separate && len(families) > 1 && s.ports.V4 == s.ports.V6 {
		return cluster.Errorf("Backend.ListenPortV6", "%d is ListenPort too, and each family's device needs its own; "+
			"change one, or set Mode to auto", s.ports.V6)
	}
	for _, family := range kernel.Families {
		if s.mode == kernel.Pick(family, overIPv4, overIPv6) && !slices.Contains(families, family) {
			return cluster.Errorf("Backend.Mode", "%s needs the nodes' %s addresses, which they publish only where pods have %[2]s; "+
				"set Enable%[2]s, or choose auto", s.mode, family)
		}
	}
	return nil
}

// deviceFor returns the name and port of the device that carries the pods of a family.
func (s settings) deviceFor(family kernel.Family) (name string, port uint16) {
	if s.mode == separate && family == kernel.IPv6 {
		return "flannel-wg-v6", s.ports.V6
	}
	return "flannel-wg", s.ports.V4
}

// underlaysFor returns the families over which the pods of one family may be carried, of those that the node has.
func (s settings) underlaysFor(family kernel.Family, families []kernel.Family) []kernel.Family {
	switch s.mode {
	case overIPv4:
		return []kernel.Family{kernel.IPv4}
	case overIPv6:
		return []kernel.Family{kernel.IPv6}
	case auto:
		return families
	default:
		return []kernel.Family{family}
	}
}
