package wireguard

import (
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	wg "golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// peers translates between the mesh's tunnel peers, which are keyed by subnet, and a device's peers, which are keyed by public key.
// It only decides, and touches no device.
type peers struct {
	link         int
	peerSettings peerSettings
	byKey        map[wgtypes.Key]*peer
	bySubnet     map[netip.Prefix]*peer
	// lost says when the device lost a key's session, which the other end may still hold.
	lost map[wgtypes.Key]time.Time
}

type peer struct {
	key wgtypes.Key
	// entries are the mesh's tunnel peers with this key, oldest first. A key can have only one endpoint,
	// so an entry with another endpoint than the first entry's is held back until the first has gone.
	entries []mesh.TunnelPeer
	// endpoint and allowed are what the device was given. Its endpoint may have roamed since.
	endpoint netip.AddrPort
	allowed  []netip.Prefix
	// inherited is the last handshake of a peer that was found on the device.
	inherited time.Time
}

func newPeers(link int, peerSettings peerSettings) *peers {
	return &peers{
		link: link, peerSettings: peerSettings,
		byKey: map[wgtypes.Key]*peer{}, bySubnet: map[netip.Prefix]*peer{}, lost: map[wgtypes.Key]time.Time{},
	}
}

// alive reports whether the session that a handshake began can still be in use.
func alive(handshake, now time.Time) bool { return now.Sub(handshake) < wg.RejectAfterTime }

func (t *peers) list() (remotes []mesh.TunnelPeer) {
	for _, p := range t.byKey {
		remotes = append(remotes, p.entries...)
	}
	return remotes
}

// observe corrects the table by what the device has. It returns the changes that remove peers
// with no subnet, which Flannel leaves behind when a node's key is replaced.
func (t *peers) observe(found []wgtypes.Peer, now time.Time) (idle []wgtypes.PeerConfig) {
	cached := t.byKey
	t.byKey, t.bySubnet = make(map[wgtypes.Key]*peer, len(found)), make(map[netip.Prefix]*peer, len(found))
	for _, live := range found {
		if len(live.AllowedIPs) == 0 {
			idle = append(idle, wgtypes.PeerConfig{PublicKey: live.PublicKey, Remove: true})
			continue
		}
		p := t.reconcile(cached[live.PublicKey], live, now)
		t.byKey[p.key] = p
		for _, subnet := range p.allowed {
			t.bySubnet[subnet] = p
		}
	}
	maps.DeleteFunc(t.lost, func(_ wgtypes.Key, when time.Time) bool { return !alive(when, now) })
	for key := range cached {
		if t.byKey[key] == nil {
			t.lost[key] = now
		}
	}
	// An entry that is held back is dropped if the device has given its subnet to another key.
	for _, p := range t.byKey {
		p.entries = slices.DeleteFunc(p.entries, func(entry mesh.TunnelPeer) bool {
			if t.bySubnet[entry.Subnet] == nil {
				t.bySubnet[entry.Subnet] = p
			}
			return t.bySubnet[entry.Subnet] != p
		})
	}
	return idle
}

// reconcile returns cached, which may be nil, if the device agrees with it. Otherwise it returns a peer that describes live.
func (t *peers) reconcile(cached *peer, live wgtypes.Peer, now time.Time) *peer {
	p := &peer{key: live.PublicKey}
	for _, allowed := range live.AllowedIPs {
		p.allowed = append(p.allowed, kernel.Prefix(&allowed))
	}
	if live.Endpoint != nil {
		p.endpoint = netip.AddrPortFrom(kernel.Addr(live.Endpoint.IP), uint16(live.Endpoint.Port))
	}
	sameSettings := t.peerSettings == peerSettings{live.PresharedKey, live.PersistentKeepaliveInterval}
	switch {
	case sameSettings && cached == nil:
		p.inherited = live.LastHandshakeTime
	case sameSettings && len(p.allowed) == len(cached.allowed) && within(p.allowed, cached.allowed) &&
		cached.endpoint.IsValid() && (p.endpoint == cached.endpoint || alive(live.LastHandshakeTime, now)):
		// While a session lives, WireGuard knows better than the cluster where the peer is.
		return cached
	default:
		// With no endpoint, its entries equal none that is wanted, so the mesh adds them all again.
		p.endpoint = netip.AddrPort{}
	}
	for _, subnet := range p.allowed {
		p.entries = append(p.entries, mesh.TunnelPeer{Link: t.link, Subnet: subnet, Endpoint: p.endpoint, Key: p.key})
	}
	return p
}

func within(some, all []netip.Prefix) bool {
	return !slices.ContainsFunc(some, func(prefix netip.Prefix) bool { return !slices.Contains(all, prefix) })
}

// change updates the table, and returns what to tell the device. It visits only the keys concerned.
func (t *peers) change(add, remove []mesh.TunnelPeer, now time.Time) (changes []wgtypes.PeerConfig) {
	touched := map[*peer]bool{}
	release := func(p *peer, subnet netip.Prefix) {
		p.entries = slices.DeleteFunc(p.entries, func(entry mesh.TunnelPeer) bool { return entry.Subnet == subnet })
		delete(t.bySubnet, subnet)
		touched[p] = true
	}
	for _, remote := range add {
		p := t.byKey[remote.Key]
		if p == nil {
			p = &peer{key: remote.Key}
			t.byKey[p.key] = p
		}
		if old := t.bySubnet[remote.Subnet]; old != nil && old != p {
			release(old, remote.Subnet)
		}
		if i := slices.IndexFunc(p.entries, func(entry mesh.TunnelPeer) bool { return entry.Subnet == remote.Subnet }); i >= 0 {
			p.entries[i] = remote
		} else {
			p.entries = append(p.entries, remote)
		}
		t.bySubnet[remote.Subnet], touched[p] = p, true
	}
	for _, remote := range remove {
		if p := t.bySubnet[remote.Subnet]; p != nil && slices.Contains(p.entries, remote) {
			release(p, remote.Subnet)
		}
	}
	for p := range touched {
		config := t.configFor(p, now)
		if !config.Remove && alive(t.lost[p.key], now) {
			// The peer would send into the lost session for 15 s. Turning keepalives on is the way to ask for a handshake.
			keepalive := config
			keepalive.PersistentKeepaliveInterval = new(time.Minute)
			changes = append(changes, keepalive)
			delete(t.lost, p.key)
		}
		changes = append(changes, config)
	}
	return changes
}

// configFor returns the configuration that brings the device in line with a peer's entries. It keeps the peer's session.
func (t *peers) configFor(p *peer, now time.Time) wgtypes.PeerConfig {
	if len(p.entries) == 0 {
		delete(t.byKey, p.key)
		t.lost[p.key] = now
		return wgtypes.PeerConfig{PublicKey: p.key, Remove: true}
	}
	config := wgtypes.PeerConfig{
		PublicKey: p.key, PresharedKey: &t.peerSettings.psk, PersistentKeepaliveInterval: &t.peerSettings.keepalive,
	}
	first := p.entries[0]
	var allowed []netip.Prefix
	for _, entry := range p.entries {
		if entry.Endpoint != first.Endpoint {
			slog.Error("two nodes publish one WireGuard key, so the second is cut off and may disturb the first; "+
				"delete the key file on one and restart its agent, or remove the one that is gone",
				"key", p.key.String(), "first", first.String(), "second", entry.String(), "file", KeyFile())
			continue
		}
		allowed = append(allowed, entry.Subnet)
		config.AllowedIPs = append(config.AllowedIPs, *kernel.IPNet(entry.Subnet))
	}
	// Replacing drops packets for a moment, so it is done only to take a subnet away.
	config.ReplaceAllowedIPs = !within(p.allowed, allowed)
	// An adopted peer with a live session may have roamed, so it keeps the endpoint that the device has.
	if first.Endpoint != p.endpoint && first.Endpoint.IsValid() && !alive(p.inherited, now) {
		config.Endpoint = net.UDPAddrFromAddrPort(first.Endpoint)
	}
	p.endpoint, p.allowed, p.inherited = first.Endpoint, allowed, time.Time{}
	return config
}

// markUncertain records that the device may have missed these changes, so that the next observe has them written again.
func (t *peers) markUncertain(changes []wgtypes.PeerConfig) {
	for _, change := range changes {
		if p := t.byKey[change.PublicKey]; p != nil {
			p.endpoint = netip.AddrPort{}
		}
	}
}
