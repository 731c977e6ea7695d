package doctor

import (
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// advertisements reports a host that has lost its IPv6 default route because forwarding is on. The sign is a link that
// still has an address from a router advertisement, but now ignores advertisements.
func (d *doctor) advertisements() {
	isDefault := func(entry netlink.Route) bool { return kernel.Prefix(entry.Dst).Bits() <= maxDefaultRouteBits }
	if slices.ContainsFunc(d.routes.V6, isDefault) {
		return
	}
	named := map[string]bool{}
	for _, address := range d.host.addresses {
		addr, name := kernel.Addr(address.IP), d.host.name(address.LinkIndex)
		if addr.Is6() && addr.IsGlobalUnicast() && address.Flags&unix.IFA_F_PERMANENT == 0 && !named[name] &&
			linkSetting(kernel.IPv6, name, "accept_ra") == 1 && linkSetting(kernel.IPv6, name, "forwarding") != 0 {
			named[name] = true
			d.add(Problem, routingTopic,
				fmt.Sprintf("run `sysctl -w %s=2`, and keep that in /etc/sysctl.d", kernel.LinkSysctl("ipv6", name, "accept_ra")),
				"the host has no IPv6 default route, and %s ignores router advertisements since forwarding is on", name)
		}
	}
}
