package mesh

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// EnsureVXLAN makes a VXLAN device on an underlay, or adopts or repairs it. It returns the device's index, and what was wrong.
// The MAC address is given at creation, so that udev leaves it alone.
func EnsureVXLAN(slot ledger.Slot, underlay Underlay, want *netlink.Vxlan) (index int, wrong []string, _ error) {
	want.VtepDevIndex, want.SrcAddr, want.UDPCSum = underlay.Index, underlay.Local.AsSlice(), true
	found, err := link.Named(want.Name)
	device, isVXLAN := found.(*netlink.Vxlan)
	switch {
	case err != nil:
		return 0, nil, err
	case found == nil:
		device, wrong, err = want, []string{want.Name + " was gone"}, createVXLAN(want)
	case !isVXLAN:
		return 0, nil, fmt.Errorf("the link %s is a %s, not a VXLAN device; delete it, or set another VNI", want.Name, found.Type())
	case !matches(device, want):
		if err := link.Delete(link.Identify(device)); err != nil {
			return 0, nil, err
		}
		device, wrong, err = want, []string{want.Name + " no longer fitted the link " + underlay.Name}, createVXLAN(want)
	case !slices.Equal(device.HardwareAddr, want.HardwareAddr):
		wrong = []string{fmt.Sprintf("%s had the MAC address %s", want.Name, device.HardwareAddr)}
		if err := netlink.LinkSetHardwareAddr(device, want.HardwareAddr); err != nil {
			return 0, nil, fmt.Errorf("give %s its MAC address back: %w", want.Name, err)
		}
	}
	if err != nil {
		return 0, nil, err
	}
	more, err := link.BringUpTunnel(slot, device, want.MTU)
	if len(wrong) == 0 {
		wrong = more
	}
	return device.Index, wrong, err
}

// matches reports whether an existing device can be kept. It may be bound to another link than the wanted one,
// since that link only limits its MTU, and does not decide how packets to peers are routed.
func matches(have, want *netlink.Vxlan) bool {
	return have.VxlanId == want.VxlanId && (have.VtepDevIndex == want.VtepDevIndex || have.MTU == want.MTU) &&
		have.SrcAddr.Equal(want.SrcAddr) && have.Port == want.Port &&
		have.GBP == want.GBP && have.Learning == want.Learning
}

func createVXLAN(want *netlink.Vxlan) error {
	switch err := netlink.LinkAdd(want); {
	case errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("create %s: %w; load the kernel module vxlan", want.Name, err)
	case errors.Is(err, unix.EEXIST):
		return fmt.Errorf("create %s: another device has VNI %d on port %d; delete it, or set another VNI",
			want.Name, want.VxlanId, want.Port)
	case err != nil:
		return fmt.Errorf("create %s: %w", want.Name, err)
	}
	return nil
}
