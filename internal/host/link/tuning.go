package link

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// PlanTuning notes what the settings will replace, and changes nothing.
func PlanTuning(ns *kernel.Namespace, ifName string, tuning ledger.Tuning) (ledger.Tuning, error) {
	err := ns.Do(func() error {
		if tuning.Wanted == (ledger.LinkSettings{}) {
			return nil
		}
		link, err := need(ifName)
		if err != nil {
			return fmt.Errorf("in the container: %w", err)
		}
		tuning.Index, tuning.MAC, tuning.Before = link.Attrs().Index, macOf(link), current(link, tuning.Wanted)
		return nil
	})
	return tuning, err
}

// current returns the link's values of those settings that are set in which.
func current(link netlink.Link, which ledger.LinkSettings) (now ledger.LinkSettings) {
	attrs := link.Attrs()
	if which.MAC != "" {
		now.MAC = attrs.HardwareAddr.String()
	}
	if which.Promisc != nil {
		now.Promisc = new(attrs.RawFlags&unix.IFF_PROMISC != 0)
	}
	if which.MTU != 0 {
		now.MTU = attrs.MTU
	}
	if which.Allmulti != nil {
		now.Allmulti = new(attrs.RawFlags&unix.IFF_ALLMULTI != 0)
	}
	if which.TxQLen != nil {
		now.TxQLen = new(attrs.TxQLen)
	}
	return now
}

func apply(link netlink.Link, settings ledger.LinkSettings) error {
	var errs []error
	note := func(key string, err error) {
		if err != nil {
			errs = append(errs, fmt.Errorf("set %s of %s: %w", key, link.Attrs().Name, err))
		}
	}
	toggle := func(key string, on *bool, set, unset func(netlink.Link) error) {
		if on != nil && *on {
			note(key, set(link))
		} else if on != nil {
			note(key, unset(link))
		}
	}
	if mac, _ := net.ParseMAC(settings.MAC); mac != nil {
		note("mac", netlink.LinkSetHardwareAddr(link, mac))
	}
	toggle("promisc", settings.Promisc, netlink.SetPromiscOn, netlink.SetPromiscOff)
	if settings.MTU != 0 {
		note("mtu", netlink.LinkSetMTU(link, settings.MTU))
	}
	toggle("allmulti", settings.Allmulti, netlink.LinkSetAllmulticastOn, netlink.LinkSetAllmulticastOff)
	if settings.TxQLen != nil {
		note("txQLen", netlink.LinkSetTxQLen(link, *settings.TxQLen))
	}
	return errors.Join(errs...)
}

// Tune applies a plan. If that fails, the sysctls are as they were.
func Tune(ns *kernel.Namespace, tuning ledger.Tuning) error {
	return ns.Do(func() (err error) {
		for _, sysctl := range slices.Sorted(maps.Keys(tuning.Sysctls)) {
			before, readErr := sysctl.Get()
			if err := sysctl.Set(tuning.Sysctls[sysctl]); err != nil {
				return cni.InvalidConfig.Errorf("sysctl: %w", err)
			}
			defer func() {
				if err != nil && readErr == nil {
					_ = sysctl.Set(before)
				}
			}()
		}
		if err := dropAdvertised(tuning.Sysctls); err != nil || tuning.Index == 0 {
			return err
		}
		link, err := netlink.LinkByIndex(tuning.Index)
		if err != nil {
			return fmt.Errorf("look up the container's interface: %w", err)
		}
		return apply(link, tuning.Wanted)
	})
}

// Untune gives the interface its settings back, if it is still the same one.
// The sysctls end with the namespace.
func Untune(ns *kernel.Namespace, tuning ledger.Tuning) error {
	if tuning.Index == 0 {
		return nil
	}
	return ns.Do(func() error {
		link, _ := netlink.LinkByIndex(tuning.Index)
		if link == nil || !slices.Contains([]string{tuning.MAC, tuning.Wanted.MAC}, macOf(link)) {
			return nil
		}
		return apply(link, tuning.Before)
	})
}

// CheckTuning reports the settings that are no longer as wanted.
func CheckTuning(ns *kernel.Namespace, ifName string, tuning ledger.Tuning) error {
	return ns.Do(func() error {
		var faults []error
		for sysctl, value := range tuning.Sysctls {
			if now, err := sysctl.Get(); err != nil {
				faults = append(faults, err)
			} else if now != strings.Join(strings.Fields(value), " ") {
				faults = append(faults, fmt.Errorf("sysctl %s is %q, not %q", sysctl, now, value))
			}
		}
		if tuning.Wanted != (ledger.LinkSettings{}) {
			link, err := need(ifName)
			if err == nil && current(link, tuning.Wanted).String() != tuning.Wanted.String() {
				err = fmt.Errorf("%s has %s, not %s", ifName, current(link, tuning.Wanted), tuning.Wanted)
			}
			faults = append(faults, err)
		}
		return errors.Join(faults...)
	})
}
