package calico

import (
	"errors"
	"fmt"
	"math"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// device is one of the tunnel devices that a node can have. Its Index is 0 while the node lacks it.
type device struct {
	*mesh.FamilyTunnel
	encapsulation calico.Encapsulation
	family        kernel.Family
}

const deviceCount = 3

func devicesOf(t *mesh.Tunnel) [deviceCount]device {
	return [...]device{{&t.IPIP, calico.IPIP, kernel.IPv4}, {&t.Families.V4, calico.VXLAN, kernel.IPv4}, {&t.Families.V6, calico.VXLAN, kernel.IPv6}}
}

// needs is what the underlay and the devices depend on in the cluster.
type needs struct {
	families kernel.PerFamily[bool]
	// devices and mtus are in the order of devicesOf. An MTU is 0 unless it is configured.
	devices    [deviceCount]bool
	mtus       [deviceCount]int
	vni, port  int
	published  kernel.PerFamily[netip.Prefix]
	registered kernel.PerFamily[netip.Addr]
	macs       kernel.PerFamily[[6]byte]
	// offloadBroken is the setting for the tunnels' checksum offload, if offloadGiven.
	offloadBroken, offloadGiven bool
	// alone says that no peer is known, so the underlay must be chosen again when one joins.
	alone bool
}

func needsOf(t *topology) needs {
	s, self, networks := t.Settings, t.Nodes[t.Self], t.networks()
	n := needs{
		mtus: [...]int{s.IPIPMTU, s.VXLANMTU, s.VXLANMTUV6}, vni: s.VXLANVNI, port: s.VXLANPort,
		published: self.Address, registered: t.Kubelet.Registered, macs: self.VXLANMAC, alone: len(t.Nodes) == 1,
	}
	n.offloadBroken, n.offloadGiven = s.override("ChecksumOffloadBroken")
	for _, family := range kernel.Families {
		*n.families.Of(family) = len(kernel.OfFamily(networks, family)) > 0
	}
	for i, one := range devicesOf(new(mesh.Tunnel)) {
		n.devices[i] = t.uses(one.encapsulation, one.family)
	}
	return n
}

// ensureDevices makes, adopts or repairs the devices of the host's families. last is what the call before returned.
// With errNoIPIP, the other devices are in place.
func ensureDevices(host mesh.Host, want needs, last mesh.Tunnel) (tunnel mesh.Tunnel, err error) {
	var unsupported error
	tunnel.Calico = true
	offloadBroken := want.offloadBroken || !want.offloadGiven && link.TunnelOffloadIsSuspect()
	for i, one := range devicesOf(&tunnel) {
		underlay := *host.Underlays.Of(one.family)
		if !want.devices[i] || !underlay.Local.IsValid() {
			continue
		}
		// VXLAN adds UDP (8), its own header (8) and the inner Ethernet header (14) to the outer IP header.
		if one.Name, one.Overhead = link.IPIPDevice, kernel.Pick(one.family, 20, 40); one.encapsulation == calico.VXLAN {
			one.Name, one.Overhead, one.Port = "vxlan"+kernel.Pick(one.family, "", "-v6")+".calico", one.Overhead+30, uint16(want.port)
		}
		if one.MTU = underlay.MTU - one.Overhead; want.mtus[i] > 0 {
			one.MTU = min(one.MTU, want.mtus[i])
		}
		var wrong []string
		if one.encapsulation == calico.IPIP {
			one.Index, wrong, err = ensureIPIP(host.Slot, one.MTU)
		} else {
			device := &netlink.Vxlan{LinkAttrs: netlink.NewLinkAttrs(), VxlanId: want.vni, Port: want.port}
			device.Name, device.MTU, device.HardwareAddr = one.Name, one.MTU, want.macs.Of(one.family)[:]
			one.Index, wrong, err = mesh.EnsureVXLAN(host.Slot, underlay, device)
		}
		if err == nil && offloadBroken {
			err = link.DisableChecksumOffload(one.Name)
		}
		switch {
		case errors.Is(err, errNoIPIP):
			unsupported = err
		case err != nil:
			return tunnel, err
		case devicesOf(&last)[i].Index != 0:
			tunnel.Repaired = append(tunnel.Repaired, wrong...)
		}
	}
	return tunnel, unsupported
}

var errNoIPIP = errors.New("load the kernel module ipip, or give the pools VXLAN")

func ensureIPIP(slot ledger.Slot, mtu int) (index int, wrong []string, _ error) {
	device, err := link.Named(link.IPIPDevice)
	if device == nil && err == nil {
		// The request loads the module, which makes the device by itself.
		err = netlink.LinkAdd(&netlink.Iptun{LinkAttrs: netlink.LinkAttrs{Name: link.IPIPDevice, TxQLen: -1}, PMtuDisc: 1})
		if errors.Is(err, unix.EOPNOTSUPP) {
			return 0, nil, fmt.Errorf("create %s: %w; %w", link.IPIPDevice, err, errNoIPIP)
		} else if err == nil || errors.Is(err, unix.EEXIST) {
			device, err = netlink.LinkByName(link.IPIPDevice)
		}
	}
	if err != nil {
		return 0, nil, fmt.Errorf("create %s: %w", link.IPIPDevice, err)
	} else if device.Type() != "ipip" {
		return 0, nil, fmt.Errorf("the link %s is a %s, not an IPIP device; rename it", link.IPIPDevice, device.Type())
	}
	wrong, err = link.BringUpTunnel(slot, device, mtu)
	return device.Attrs().Index, wrong, err
}

// podMTU is that of the narrowest way to other nodes, also where CrossSubnet spares some of them the tunnel.
func podMTU(host mesh.Host, tunnel mesh.Tunnel) int {
	mtu := math.MaxUint16
	for _, family := range host.Families {
		mtu = min(mtu, host.Underlays.Of(family).MTU)
	}
	for _, one := range devicesOf(&tunnel) {
		if one.Index != 0 {
			mtu = min(mtu, one.MTU)
		}
	}
	return mtu
}
