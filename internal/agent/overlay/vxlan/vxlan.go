// Package vxlan carries pods' packets in the kernel's VXLAN devices, as Flannel's peers expect them.
package vxlan

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/overlay/mesh"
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
	case found != nil && !isVXLAN:
		return nil, fmt.Errorf("the link %s is a %s, not a VXLAN device; delete it, or set another VNI", spec.Name, found.Type())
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
		LinkAttrs: netlink.NewLinkAttrs(), VxlanId: int(b.VNI), VtepDevIndex: underlay.Index, SrcAddr: underlay.Local.AsSlice(),
		Port: int(b.Port), GBP: b.GBP, Learning: b.Learning, UDPCSum: true,
	}
	// An address that is given at creation is one that udev leaves alone.
	want.Name, want.MTU, want.HardwareAddr = spec.Name, spec.MTU, mac[:]
	if !isVXLAN || !matches(device, want) {
		if wrong = []string{spec.Name + " was gone"}; isVXLAN {
			wrong = []string{spec.Name + " no longer fitted the link " + underlay.Name}
			if err := link.Delete(link.Identify(device)); err != nil {
				return nil, err
			}
		}
		if device, err = create(want); err != nil {
			return nil, err
		}
	}
	if !slices.Equal(device.HardwareAddr, mac[:]) {
		wrong = append(wrong, fmt.Sprintf("%s had the MAC address %s", spec.Name, device.HardwareAddr))
		if err := netlink.LinkSetHardwareAddr(device, mac[:]); err != nil {
			return nil, fmt.Errorf("give %s its MAC address back: %w", spec.Name, err)
		}
	}
	more, err := link.BringUpTunnel(host.Slot, device, spec.MTU)
	if len(wrong) == 0 {
		wrong = more
	}
	// Flannel finds its own MAC address by splitting this text, so the format must be exactly this.
	spec.Index, spec.Port, spec.Data = device.Index, uint16(device.Port), fmt.Sprintf(`{"VNI":%d,"VtepMAC":"%s"}`, b.VNI, *mac)
	return wrong, err
}

// matches reports whether an existing device can be kept. It may be bound to another link than the wanted one,
// since that link only limits its MTU, and does not decide how packets to peers are routed.
func matches(have, want *netlink.Vxlan) bool {
	return have.VxlanId == want.VxlanId && (have.VtepDevIndex == want.VtepDevIndex || have.MTU == want.MTU) &&
		have.SrcAddr.Equal(want.SrcAddr) && have.Port == cmp.Or(want.Port, defaultPort) &&
		have.GBP == want.GBP && have.Learning == want.Learning
}

func create(want *netlink.Vxlan) (*netlink.Vxlan, error) {
	want.Port = cmp.Or(want.Port, defaultPort)
	switch err := netlink.LinkAdd(want); {
	case errors.Is(err, unix.EOPNOTSUPP):
		return nil, fmt.Errorf("create %s: %w; load the kernel module vxlan", want.Name, err)
	case errors.Is(err, unix.EEXIST):
		return nil, fmt.Errorf("create %s: another device has VNI %d on port %d; delete it, or set another VNI",
			want.Name, want.VxlanId, want.Port)
	case err != nil:
		return nil, fmt.Errorf("create %s: %w", want.Name, err)
	}
	return want, nil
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
