package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// An interface is up before tuning runs, and so may have heard a router already. Turning
// accept_ra off only stops the kernel from listening: what it has learnt stays for hours.

// advertised names the kinds of thing that an interface learns from a router.
type advertised struct{ addresses, prefixes, defaultRoutes, otherRoutes bool }

// refusedBy returns, for each link, what these settings turn off.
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

// dropAdvertised removes what the links would not have learnt, had these settings come first.
// Those of "all" and "default" do not reach a link that exists.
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
	// The kernel marks the route to an advertised prefix as it does that to an address's own subnet.
	var subnets []netip.Prefix
	for _, address := range addresses {
		prefix := kernel.Prefix(address.IPNet)
		if prefix.Addr().Is4() {
			continue
		}
		// Temporary addresses go with the one that they were made from. Older kernels do that only if the request has the flag.
		if learnt := address.Flags&unix.IFA_F_MANAGETEMPADDR != 0; learnt && a.addresses {
			request := &netlink.Addr{IPNet: address.IPNet, Flags: unix.IFA_F_MANAGETEMPADDR}
			if err := netlink.AddrDel(link, request); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
				return fmt.Errorf("take the advertised address %s off %s: %w", prefix, link.Attrs().Name, err)
			}
		} else if address.Flags&(unix.IFA_F_TEMPORARY|unix.IFA_F_NOPREFIXROUTE) == 0 {
			subnets = append(subnets, prefix.Masked(), kernel.Prefix(address.Peer).Masked())
		}
	}
	routes, err := routesInAnyTable(link)
	return errors.Join(err, deleteRoutes(link, slices.DeleteFunc(routes, func(route ledger.Route) bool { return !a.has(route, subnets) })))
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
