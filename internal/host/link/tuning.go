package link

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// PlanTuning adds the interface's current values of the wanted settings to tuning, and changes nothing.
func PlanTuning(ns *kernel.Namespace, ifName string, tuning ledger.Tuning) (ledger.Tuning, error) {
	err := ns.Do(func() error {
		if tuning.Wanted == (ledger.LinkSettings{}) {
			return nil
		}
		link, err := requireLink(ifName)
		if err != nil {
			return fmt.Errorf("in the container: %w", err)
		}
		tuning.Index, tuning.MAC, tuning.Before = link.Attrs().Index, macOf(link), current(link, tuning.Wanted)
		return nil
	})
	return tuning, err
}

// current returns the link's current values of the settings that are set in which.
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

// Tune applies a plan from PlanTuning. If it fails, it puts the sysctls back.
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

// Untune gives the interface its old settings back, if it is still the same link. It leaves the sysctls,
// which end with the namespace.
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
			link, err := requireLink(ifName)
			if err == nil && current(link, tuning.Wanted).String() != tuning.Wanted.String() {
				err = fmt.Errorf("%s has %s, not %s", ifName, current(link, tuning.Wanted), tuning.Wanted)
			}
			faults = append(faults, err)
		}
		return errors.Join(faults...)
	})
}

// An interface is up before the tuning plugin runs, so it may already have received a router advertisement. Turning
// accept_ra off only stops the kernel from listening: the addresses and routes that it has learnt stay for hours.

// advertised selects among the things that an interface learns from router advertisements.
type advertised struct{ addresses, prefixes, defaultRoutes, otherRoutes bool }

// refusedBy returns, for each link, the things that these sysctls stop it from learning.
func refusedBy(sysctls map[kernel.Sysctl]string) map[string]advertised {
	refused := map[string]advertised{}
	for sysctl, value := range sysctls {
		rest, perLink := strings.CutPrefix(string(sysctl), "net/ipv6/conf/")
		name, setting, _ := strings.Cut(rest, "/")
		if !perLink || strings.TrimSpace(value) != "0" {
			continue
		}
		kinds := refused[name]
		switch setting {
		case "accept_ra":
			kinds = advertised{true, true, true, true}
		case "accept_ra_pinfo":
			kinds.addresses, kinds.prefixes = true, true
		case "autoconf":
			kinds.addresses = true
		case "accept_ra_defrtr":
			kinds.defaultRoutes = true
		case "accept_ra_rtr_pref":
			kinds.otherRoutes = true
		default:
			continue
		}
		refused[name] = kinds
	}
	return refused
}

// dropAdvertised removes the addresses and routes that the links would not have learnt if these sysctls had been set
// first. It ignores the sysctls of "all" and "default", which do not affect a link that already exists.
func dropAdvertised(sysctls map[kernel.Sysctl]string) (err error) {
	for name, kinds := range refusedBy(sysctls) {
		found, findErr := byName(name)
		if err = errors.Join(err, findErr); found != nil {
			err = errors.Join(err, kinds.dropFrom(found))
		}
	}
	return err
}

func (a advertised) dropFrom(link netlink.Link) error {
	addresses, err := addressesOf(link)
	if err != nil {
		return err
	}
	// The route to an advertised prefix looks the same as the route to an address's own subnet, so the subnets of the
	// addresses that stay are listed to tell the two apart.
	var subnets []netip.Prefix
	for _, address := range addresses {
		prefix := kernel.Prefix(address.IPNet)
		if prefix.Addr().Is4() {
			continue
		}
		// The kernel deletes temporary addresses along with the address that they were made from. Older kernels do so
		// only if the request has the flag.
		if advertisedAddress := address.Flags&unix.IFA_F_MANAGETEMPADDR != 0; advertisedAddress && a.addresses {
			request := &netlink.Addr{IPNet: address.IPNet, Flags: unix.IFA_F_MANAGETEMPADDR}
			if err := netlink.AddrDel(link, request); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
				return fmt.Errorf("take the advertised address %s off %s: %w", prefix, link.Attrs().Name, err)
			}
		} else if address.Flags&(unix.IFA_F_TEMPORARY|unix.IFA_F_NOPREFIXROUTE) == 0 {
			subnets = append(subnets, prefix.Masked(), kernel.Prefix(address.Peer).Masked())
		}
	}
	routes, err := routesInAnyTable(link)
	routes = slices.DeleteFunc(routes, func(route ledger.Route) bool { return !a.has(route, subnets) })
	return errors.Join(err, deleteRoutes(link, routes))
}

func (a advertised) has(route ledger.Route, subnets []netip.Prefix) bool {
	switch {
	case !route.Dst.Addr().Is6() || route.Dst.Addr().IsMulticast() || route.Dst.Addr().IsLinkLocalUnicast():
		return false
	case route.Protocol != unix.RTPROT_RA && route.Protocol != unix.RTPROT_KERNEL:
		return false
	case !route.Gateway.IsValid():
		return a.prefixes && !slices.Contains(subnets, route.Dst)
	case route.Dst.Bits() == 0:
		return a.defaultRoutes
	}
	return a.otherRoutes
}
