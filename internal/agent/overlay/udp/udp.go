// Package udp is Flannel's udp back end: each datagram is one bare IPv4 packet,
// relayed by this process between a TUN device and a socket.
package udp

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/host/link"
)

const (
	defaultPort = 8285
	// Outer IPv4 (20) and UDP (8).
	overhead = 28
)

type backend struct {
	port, configuredMTU uint16

	socket *socket
	relay  *relay
	// current is what the last successful EnsureDevices returned.
	current mesh.FamilyTunnel
}

// New reads the back end's settings, and changes nothing. The result is a mesh.PeerRouter.
func New(config cluster.Config) (mesh.Backend, error) {
	var keys struct{ Port, MTU uint16 }
	if err := cluster.Decode("Backend.", config.Backend, &keys); err != nil {
		return nil, err
	}
	if len(kernel.OfFamily(config.Networks, kernel.IPv6)) > 0 {
		return nil, cluster.Errorf("EnableIPv6", "the udp back end carries only IPv4; "+
			"set it to false, or set Backend.Type to vxlan, host-gw or wireguard")
	}
	return &backend{port: cmp.Or(keys.Port, defaultPort), configuredMTU: keys.MTU}, nil
}

func (b *backend) EnsureDevices(host mesh.Host) (tunnel mesh.Tunnel, err error) {
	if slices.Contains(host.Families, kernel.IPv6) {
		return tunnel, cluster.Errorf("Backend.Type", "udp carries only IPv4, and this node has an IPv6 subnet; "+
			"choose vxlan, host-gw or wireguard, or set Network and leave EnableIPv6 false")
	}
	mtu, err := mesh.InnerMTU(b.configuredMTU, host.Underlays.V4, overhead, kernel.IPv4)
	if err != nil {
		return tunnel, err
	}
	// The socket comes first, so that a port in use leaves no device behind.
	if err := b.bind(netip.AddrPortFrom(host.Underlays.V4.Local, b.port)); err != nil {
		return tunnel, err
	}
	deviceName := fmt.Sprint("flannel", host.Slot)
	device, err := link.Named(deviceName)
	if err != nil {
		return tunnel, err
	}
	if b.relay == nil || device == nil || device.Attrs().Index != b.relay.index || b.relay.failed.Load() {
		b.stopRelay()
		if b.relay, device, err = openRelay(deviceName); err != nil {
			return tunnel, err
		}
	}
	b.relay.start(b.socket)
	wrong, err := link.BringUpTunnel(host.Slot, device, mtu)
	if err != nil {
		return tunnel, err
	}
	switch {
	case b.current.Index == 0:
	case b.current.Index != b.relay.index:
		tunnel.Repaired = []string{deviceName + " was gone"}
	case b.current.MTU == mtu:
		tunnel.Repaired = wrong
	}
	b.current = mesh.FamilyTunnel{Device: mesh.Device{Name: deviceName, Index: b.relay.index}, MTU: mtu, Overhead: overhead, Port: b.port}
	tunnel.Families.V4 = b.current
	return tunnel, nil
}

// bind moves the socket to local, unless it is there.
func (b *backend) bind(local netip.AddrPort) error {
	if b.socket != nil && b.socket.local == local {
		return nil
	}
	bound, err := listen(local)
	if err != nil {
		return err
	}
	b.unbind()
	b.socket = bound
	return nil
}

func (b *backend) unbind() {
	if b.relay != nil {
		b.relay.stop()
	}
	if b.socket != nil {
		_ = b.socket.conn.Close()
		b.socket = nil
	}
}

func (b *backend) stopRelay() {
	if b.relay != nil {
		b.relay.close()
		b.relay = nil
	}
}

func (b *backend) Entries(peer cluster.Node, family kernel.Family) ([]mesh.Entry, error) {
	end := peer.Ends.Of(family)
	if !end.Subnet.Addr().Is4() || !end.Address.Is4() {
		return nil, fmt.Errorf("the udp back end needs an IPv4 subnet and public address, and it has %s and %s", end.Subnet, end.Address)
	}
	// The port is not published, so it is the same on every node.
	return []mesh.Entry{mesh.TunnelPeer{Link: b.current.Index, Subnet: end.Subnet, Endpoint: netip.AddrPortFrom(end.Address, b.port)}}, nil
}

func (b *backend) TunnelPeers() ([]mesh.TunnelPeer, error) {
	if b.relay == nil {
		return nil, nil
	}
	return b.relay.peers.list(), nil
}

func (b *backend) Change(add, remove []mesh.TunnelPeer) error {
	if b.relay == nil {
		return errors.New("change the tunnel's peers: its device has not been made")
	}
	// Adding first leaves no moment at which a peer that moves has no entry.
	for _, remote := range add {
		b.relay.peers.add(remote)
	}
	for _, remote := range remove {
		b.relay.peers.remove(remote)
	}
	return nil
}

func (b *backend) Close() {
	b.stopRelay()
	b.unbind()
}
