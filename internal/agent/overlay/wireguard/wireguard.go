// Package wireguard is Flannel's wireguard back end. It uses the kernel's
// WireGuard where there is one, and else runs wireguard-go in this process.
package wireguard

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// Outer IPv6 (40), UDP (8) and WireGuard (32). Flannel subtracts the same over IPv4, and the nodes' MTUs must agree.
const overhead = 80

type backend struct {
	settings
	private, public wgtypes.Key
	// own are the node's public addresses.
	own kernel.PerFamily[netip.Addr]
	// byFamily has each family's device. devices lists each device once, even if both families share it.
	byFamily kernel.PerFamily[*device]
	devices  []*device
}

// New reads the back end's settings, and changes nothing. The result is a mesh.PeerRouter.
func New(config cluster.Config) (mesh.Backend, error) {
	parsed, err := parseSettings(config.Backend)
	if err != nil {
		return nil, err
	}
	var families []kernel.Family
	for _, network := range config.Networks {
		families = append(families, kernel.FamilyOf(network.Addr()))
	}
	if len(families) > 0 {
		if err := parsed.check(families); err != nil {
			return nil, err
		}
	}
	return &backend{settings: parsed}, nil
}

func (b *backend) EnsureDevices(host mesh.Host) (mesh.Tunnel, error) {
	tunnel := mesh.Tunnel{Type: "wireguard", NoSourceAddress: true}
	if err := b.check(host.Families); err != nil {
		return mesh.Tunnel{}, err
	}
	for _, family := range host.Families {
		mtu, err := b.innerMTU(host, family)
		if err != nil {
			return mesh.Tunnel{}, err
		}
		tunnel.Families.Of(family).MTU = mtu
	}
	b.assign(host)
	if lost, err := b.loadKey(); err != nil {
		return mesh.Tunnel{}, err
	} else if lost {
		tunnel.Repaired = append(tunnel.Repaired, KeyFile()+" was gone")
	}
	var last *device
	for _, family := range host.Families {
		d, spec := *b.byFamily.Of(family), tunnel.Families.Of(family)
		if d != last {
			locals := kernel.PerFamily[netip.Addr]{V4: host.Underlays.V4.Local, V6: host.Underlays.V6.Local}
			repaired, err := d.ensure(b.private, spec.MTU, locals)
			if err != nil {
				return mesh.Tunnel{}, err
			}
			last, tunnel.Repaired = d, append(tunnel.Repaired, repaired...)
		}
		spec.Device, spec.Overhead, spec.Port, spec.Data = d.Device, overhead, d.port, advert{b.public, d.port}.String()
	}
	return tunnel, nil
}

// innerMTU returns what fits every underlay that a family's packets may take.
func (b *backend) innerMTU(host mesh.Host, family kernel.Family) (int, error) {
	least := math.MaxInt
	for _, over := range b.underlaysFor(family, host.Families) {
		mtu, err := mesh.InnerMTU(b.mtu, *host.Underlays.Of(over), overhead, family)
		if err != nil {
			return 0, err
		}
		least = min(least, mtu)
	}
	return least, nil
}

// assign gives each of the host's families its device, and closes any that serves none.
func (b *backend) assign(host mesh.Host) {
	b.own, b.byFamily = kernel.PerFamily[netip.Addr]{}, kernel.PerFamily[*device]{}
	for _, family := range host.Families {
		name, port := b.deviceFor(family)
		name = host.Slot.Mark(name, ".")
		i := slices.IndexFunc(b.devices, func(d *device) bool { return d.Name == name })
		if i < 0 {
			added := &device{Device: mesh.Device{Name: name}, slot: host.Slot, port: port, peerSettings: b.peerSettings}
			added.quiet = host.Published.Ends.Of(family).Address.IsValid() && host.Published.Backend != "wireguard"
			i, b.devices = len(b.devices), append(b.devices, added)
		}
		*b.own.Of(family), *b.byFamily.Of(family) = host.Underlays.Of(family).Public, b.devices[i]
	}
	b.devices = slices.DeleteFunc(b.devices, func(d *device) bool {
		idle := d != b.byFamily.V4 && d != b.byFamily.V6
		if idle {
			d.close()
		}
		return idle
	})
}

// loadKey reads the key file. If that is missing, it saves the key in use there, so that the peers' sessions go on.
func (b *backend) loadKey() (lost bool, err error) {
	first, fallback := b.private == wgtypes.Key{}, b.private
	for _, d := range b.devices {
		if fallback == (wgtypes.Key{}) {
			fallback = kernelKey(d.Name)
		}
	}
	key, saved, err := ensureKey(KeyFile(), fallback)
	if err != nil {
		return false, err
	}
	if key != b.private {
		protectKey(KeyFile())
		b.private, b.public = key, key.PublicKey()
	}
	return saved && !first, nil
}

func (b *backend) Entries(peer cluster.Node, family kernel.Family) ([]mesh.Entry, error) {
	d := *b.byFamily.Of(family)
	if d == nil {
		return nil, fmt.Errorf("this node has no WireGuard device for %s", family)
	}
	key, endpoint, err := b.locate(peer, family, b.own)
	if err != nil {
		return nil, err
	}
	if key == b.public {
		return nil, fmt.Errorf("it publishes this node's own WireGuard key; "+
			"if it is another machine, delete %s there and restart its agent", KeyFile())
	}
	return []mesh.Entry{mesh.TunnelPeer{Link: d.Index, Subnet: peer.Ends.Of(family).Subnet, Endpoint: endpoint, Key: key}}, nil
}

func (b *backend) TunnelPeers() (remotes []mesh.TunnelPeer, err error) {
	for _, d := range b.devices {
		if _, err := d.readState(); err != nil {
			return nil, err
		}
		remotes = append(remotes, d.peers.list()...)
	}
	return remotes, nil
}

func (b *backend) Sessions() map[netip.Prefix]bool {
	subnets := map[netip.Prefix]bool{}
	for _, d := range b.devices {
		state, err := d.readState()
		if err != nil {
			continue
		}
		for _, peer := range state.Peers {
			for _, allowed := range peer.AllowedIPs {
				subnets[kernel.Prefix(&allowed)] = alive(peer.LastHandshakeTime, time.Now())
			}
		}
	}
	return subnets
}

func (b *backend) Change(add, remove []mesh.TunnelPeer) (err error) {
	for _, d := range b.devices {
		elsewhere := func(remote mesh.TunnelPeer) bool { return remote.Link != d.Index }
		added, removed := slices.DeleteFunc(slices.Clone(add), elsewhere), slices.DeleteFunc(slices.Clone(remove), elsewhere)
		err = errors.Join(err, d.change(added, removed))
	}
	return err
}

func (b *backend) Close() {
	for _, d := range b.devices {
		d.close()
	}
}
