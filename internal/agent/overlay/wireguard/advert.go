package wireguard

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// advert is what a node publishes for one family. If it has no port, the node listens on the same port as this one.
type advert struct {
	key  wgtypes.Key
	port uint16
}

func (a advert) String() string { return fmt.Sprintf(`{"PublicKey":"%s","Port":%d}`, a.key, a.port) }

func parseAdvert(data string) (advert, error) {
	var keys struct {
		PublicKey string
		Port      uint16
	}
	if err := json.Unmarshal([]byte(cmp.Or(data, "null")), &keys); err != nil {
		return advert{}, fmt.Errorf("its back end's data cannot be read: %w", err)
	}
	key, err := wgtypes.ParseKey(keys.PublicKey)
	if err != nil || key == (wgtypes.Key{}) {
		return advert{}, errors.New("its back end's data has no PublicKey of 32 bytes in base64; check that it runs the wireguard back end")
	}
	return advert{key, keys.Port}, nil
}

// locate returns the key and endpoint for a peer's pods of one family. own are this node's public addresses.
func (s settings) locate(peer cluster.Node, family kernel.Family, own kernel.PerFamily[netip.Addr]) (wgtypes.Key, netip.AddrPort, error) {
	over := s.underlayTo(peer, family, own)
	address := peer.Ends.Of(over).Address
	if !address.IsValid() {
		return wgtypes.Key{}, netip.AddrPort{}, fmt.Errorf("it has no public %s address, which the mode %s needs", over, s.mode)
	}
	// With one device for both families, the IPv4 advert counts. Flannel's IPv6 advert names ListenPortV6, where nothing listens then.
	if s.mode != separate && peer.Ends.V4.Subnet.IsValid() {
		family = kernel.IPv4
	}
	published, err := parseAdvert(peer.Ends.Of(family).Data)
	if s.mode != separate && family == kernel.IPv6 && published.port == s.ports.V6 {
		published.port = 0
	}
	_, port := s.deviceFor(family)
	return published.key, netip.AddrPortFrom(address, cmp.Or(published.port, port)), err
}

// underlayTo returns the family over which a peer's pods of one family are reached.
func (s settings) underlayTo(peer cluster.Node, family kernel.Family, own kernel.PerFamily[netip.Addr]) kernel.Family {
	if s.mode != auto {
		return s.underlaysFor(family, nil)[0]
	}
	public := func(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !addr.IsPrivate() }
	v4, v6 := peer.Ends.V4.Address, peer.Ends.V6.Address
	switch {
	case !own.V6.IsValid() || !v6.IsValid() && own.V4.IsValid():
		return kernel.IPv4
	case !own.V4.IsValid() || !v4.IsValid(), !public(v4) && public(v6) && public(own.V6):
		return kernel.IPv6
	}
	return kernel.IPv4
}
