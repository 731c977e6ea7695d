// Package vxlan carries pods' packets in the kernel's VXLAN devices, as Flannel's peers expect them.
package vxlan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// defaultPort is the kernel's default, which is older than the standard's 4789.
const defaultPort = 8472

type backend struct {
	VNI                          uint32
	Port, MTU                    uint16
	GBP, Learning, DirectRouting bool

	host   mesh.Host
	tunnel mesh.Tunnel
	// macs are the devices' addresses, which never change once peers may know them.
	macs kernel.PerFamily[mesh.MAC]
}

// New returns the back end that config describes.
func New(config cluster.Config) (mesh.Backend, error) {
	b := &backend{VNI: 1}
	if err := cluster.Decode("Backend.", config.Backend, b); err != nil {
		return nil, err
	} else if b.VNI >= 1<<24 {
		return nil, cluster.Errorf("Backend.VNI", "%d is more than the %d that VXLAN has room for", b.VNI, 1<<24-1)
	}
	return b, nil
}

func (b *backend) EnsureDevices(host mesh.Host) (_ mesh.Tunnel, err error) {
	tunnel := mesh.Tunnel{Type: "vxlan", KeepsMarks: true, Direct: b.DirectRouting}
	for _, family := range host.Families {
		spec := tunnel.Families.Of(family)
		// Outer IP, UDP (8), VXLAN (8) and inner Ethernet (14).
		spec.Name, spec.Overhead = fmt.Sprintf("flannel%s.%d", kernel.Pick(family, "", "-v6"), b.VNI), kernel.Pick(family, 20, 40)+30
		if len(spec.Name) >= unix.IFNAMSIZ {
			return tunnel, cluster.Errorf("Backend.VNI", "the device's name, %s, would be longer than the 15 bytes that Linux allows; "+
				"use a smaller number", spec.Name)
		}
		if spec.MTU, err = mesh.InnerMTU(b.MTU, *host.Underlays.Of(family), spec.Overhead, family); err != nil {
			return tunnel, err
		}
	}
	for _, family := range host.Families {
		madeBefore := *b.macs.Of(family) != mesh.MAC{}
		wrong, err := b.ensureDevice(family, host, tunnel.Families.Of(family))
		if err != nil {
			return tunnel, err
		} else if madeBefore {
			tunnel.Repaired = append(tunnel.Repaired, wrong...)
		}
	}
	b.host, b.tunnel = host, tunnel
	return tunnel, nil
}

// ensureDevice makes or repairs one family's device, fills in the rest of spec, and returns what was wrong with the device.
func (b *backend) ensureDevice(family kernel.Family, host mesh.Host, spec *mesh.FamilyTunnel) (wrong []string, _ error) {
	found, err := link.Named(spec.Name)
	device, isVXLAN := found.(*netlink.Vxlan)
	switch {
	case err != nil:
		return nil, err
	case found != nil && slices.ContainsFunc(host.Others, func(other ledger.Slot) bool { return link.IsTunnelOf(other, found) }):
		return nil, cluster.Errorf("Backend.VNI", "%s belongs to another overlay of this host; give each a VNI of its own", spec.Name)
	}
	mac, underlay := b.macs.Of(family), host.Underlays.Of(family)
	if isVXLAN {
		*mac = cmp.Or(*mac, mesh.MAC(device.HardwareAddr))
	}
	published, _ := parseData(host.Published.Ends.Of(family).Data)
	*mac = cmp.Or(*mac, published, mesh.MAC(link.RandomMAC()))

	want := &netlink.Vxlan{
		LinkAttrs: netlink.NewLinkAttrs(), VxlanId: int(b.VNI), Port: int(cmp.Or(b.Port, defaultPort)), GBP: b.GBP, Learning: b.Learning,
	}
	want.Name, want.MTU, want.HardwareAddr = spec.Name, spec.MTU, mac[:]
	spec.Index, wrong, err = mesh.EnsureVXLAN(host.Slot, *underlay, want)
	// Flannel finds its own MAC address by splitting this text, so the format must be exactly this.
	spec.Port, spec.Data = uint16(want.Port), fmt.Sprintf(`{"VNI":%d,"VtepMAC":"%s"}`, b.VNI, *mac)
	return wrong, err
}

func parseData(text string) (mesh.MAC, error) {
	var data struct{ VtepMAC string }
	_ = json.Unmarshal([]byte(text), &data) // Bad JSON leaves the address empty, which is refused below.
	mac, err := net.ParseMAC(data.VtepMAC)
	if err != nil || len(mac) != len(mesh.MAC{}) || mac[0]&1 != 0 || slices.Max(mac) == 0 {
		return mesh.MAC{}, fmt.Errorf("its back-end data %.80q has no unicast VtepMAC", text)
	}
	return mesh.MAC(mac), nil
}

func (b *backend) Entries(peer cluster.Node, family kernel.Family) ([]mesh.Entry, error) {
	end, underlay, device := peer.Ends.Of(family), b.host.Underlays.Of(family), b.tunnel.Families.Of(family).Index
	if route, adjacent := underlay.DirectRoute(*end); adjacent && b.DirectRouting {
		return []mesh.Entry{route}, nil
	}
	mac, err := parseData(end.Data)
	if err != nil {
		return nil, err
	} else if mac == *b.macs.Of(family) {
		return nil, fmt.Errorf("it publishes this node's VtepMAC, %s; "+
			"if one is a clone of the other, delete its tunnel device and what it publishes", mac)
	}
	return []mesh.Entry{
		mesh.Neighbour{Link: device, Addr: end.Subnet.Addr(), MAC: mac},
		mesh.Forwarding{Link: device, MAC: mac, To: end.Address},
		mesh.Route{Dst: end.Subnet, Via: end.Subnet.Addr(), Link: device, OnLink: true},
	}, nil
}

func (*backend) Close() {}
