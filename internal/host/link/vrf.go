package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// findVRF returns nil if there is no link of the wanted name, and an error if that link is not the wanted VRF.
func findVRF(want ledger.VRF) (*netlink.Vrf, error) {
	found, err := byName(want.Name)
	vrf, isVRF := found.(*netlink.Vrf)
	switch {
	case found == nil:
		return nil, err
	case !isVRF:
		return nil, cni.InvalidConfig.Errorf("vrfname: the container's %s is a %s, not a VRF; choose another name",
			want.Name, found.Type())
	case want.Table != 0 && int(vrf.Table) != want.Table:
		return nil, cni.InvalidConfig.Errorf("table: the VRF %s has table %d already, not %d; leave the key out, or choose another name",
			want.Name, vrf.Table, want.Table)
	}
	return vrf, nil
}

// PlanVRF chooses the VRF's routing table, and changes nothing.
func PlanVRF(ns *kernel.Namespace, ifName string, plan ledger.VRF) (ledger.VRF, error) {
	err := ns.Do(func() error {
		inner, err := requireLink(ifName)
		if err != nil {
			return fmt.Errorf("in the container: %w", err)
		} else if plan.Index = inner.Attrs().Index; inner.Attrs().MasterIndex != 0 {
			return cni.InvalidConfig.Errorf("vrfname: %s is in a VRF, a bridge or a bond already, and can be in only one", ifName)
		}
		vrf, err := findVRF(plan)
		if vrf != nil {
			plan.Table = int(vrf.Table)
		} else if plan.Table == 0 && err == nil {
			var next func() int
			next, err = freeTables(1)
			plan.Table = next()
		}
		return err
	})
	return plan, err
}

// JoinVRF carries out a plan from PlanVRF.
func JoinVRF(ns *kernel.Namespace, plan ledger.VRF) error {
	return ns.Do(func() error {
		vrf, err := findVRF(plan)
		if vrf == nil && err == nil {
			attrs := netlink.NewLinkAttrs()
			attrs.Name, attrs.HardwareAddr, attrs.Flags = plan.Name, RandomMAC(), net.FlagUp
			vrf = &netlink.Vrf{LinkAttrs: attrs, Table: uint32(plan.Table)}
			err = Create(vrf)
		}
		if err != nil {
			return err
		}
		inner, err := netlink.LinkByIndex(plan.Index)
		if err != nil {
			return fmt.Errorf("look up the container's interface: %w", err)
		}
		return changeVRF(inner, vrf.Index, unix.RT_TABLE_MAIN, plan.Table)
	})
}

// changeVRF moves an interface to another VRF, or out of one if master is 0. It puts back the routes and the IPv6
// addresses, which the kernel drops in the move.
func changeVRF(inner netlink.Link, master, from, to int) error {
	name := inner.Attrs().Name
	addresses, addressesErr := permanentAddressesOf(inner)
	routes, err := manualRoutesOf(inner, from)
	if err := errors.Join(addressesErr, err); err != nil {
		return err
	} else if err := netlink.LinkSetMasterByIndex(inner, master); err != nil {
		return fmt.Errorf("change the VRF of %s: %w", name, err)
	}
	for _, address := range addresses {
		err = errors.Join(err, addAddress(inner, kernel.Prefix(address.IPNet), false, address.Flags&unix.IFA_F_NOPREFIXROUTE != 0))
	}
	// The kernel has set the link down and up, and accepts its IPv6 routes only once it is ready again.
	if inner.Attrs().RawFlags&unix.IFF_RUNNING != 0 && err == nil {
		_, err = awaitUsable(ledger.Inside{Addresses: prefixes(addresses)}, name)
	}
	return cmp.Or(err, restoreRoutes(inner, inTable(to, routes)))
}

// LeaveVRF undoes JoinVRF. A VRF that Cleat made is deleted when its last interface leaves.
func LeaveVRF(ns *kernel.Namespace, plan ledger.VRF) error {
	return ns.Do(func() error {
		vrf, _ := findVRF(plan)
		if vrf == nil {
			return nil
		}
		if inner, _ := netlink.LinkByIndex(plan.Index); inner != nil && inner.Attrs().MasterIndex == vrf.Index {
			// The error is dropped: the interface is about to be deleted, or is now the container's to manage.
			_ = changeVRF(inner, 0, plan.Table, unix.RT_TABLE_MAIN)
		}
		if ports, err := portsOf(vrf); err != nil || !IsOwn(vrf) || len(ports) > 0 {
			return err
		}
		return Delete(Identify(vrf))
	})
}

// CheckVRF reports an interface that is not in the VRF.
func CheckVRF(ns *kernel.Namespace, ifName string, want ledger.VRF) error {
	return ns.Do(func() error {
		vrf, vrfErr := findVRF(want)
		inner, err := requireLink(ifName)
		if err = errors.Join(vrfErr, err); err == nil && (vrf == nil || inner.Attrs().MasterIndex != vrf.Index) {
			return fmt.Errorf("%s is not in the VRF %s", ifName, want.Name)
		}
		return err
	})
}
