package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/uplink"
)

// router asks one namespace's kernel how it would route packets. It sends none.
type router struct {
	handle  *netlink.Handle
	links   map[int]*netlink.LinkAttrs
	indexes map[string]int
	// ifbs marks the ifb devices, which only queue the packets of other links.
	ifbs      map[int]bool
	addresses []netlink.Addr
	rules     kernel.PerFamily[[]netlink.Rule]
}

// newRouter returns a router for the calling thread's network namespace.
func newRouter() (*router, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	r := &router{handle: handle, links: map[int]*netlink.LinkAttrs{}, indexes: map[string]int{}, ifbs: map[int]bool{}}
	links, linksErr := kernel.Dump(handle.LinkList)
	for _, found := range links {
		r.links[found.Attrs().Index], r.ifbs[found.Attrs().Index] = found.Attrs(), found.Type() == "ifb"
		r.indexes[found.Attrs().Name] = found.Attrs().Index
	}
	r.addresses, err = kernel.Dump(func() ([]netlink.Addr, error) { return handle.AddrList(nil, netlink.FAMILY_ALL) })
	if err := errors.Join(linksErr, err); err != nil {
		handle.Close()
		return nil, fmt.Errorf("list links and addresses: %w", err)
	}
	for _, family := range kernel.Families {
		// A kernel with only one table has no rules to list.
		*r.rules.Of(family), _ = kernel.Dump(func() ([]netlink.Rule, error) { return handle.RuleList(int(family)) })
	}
	return r, nil
}

func (r *router) close() { r.handle.Close() }

func (r *router) name(index int) string {
	if attrs := r.links[index]; attrs != nil {
		return attrs.Name
	}
	return "link " + strconv.Itoa(index)
}

// index returns zero if no link has the name.
func (r *router) index(name string) int { return r.indexes[name] }

func (r *router) has(addr netip.Addr) bool {
	return slices.ContainsFunc(r.addresses, func(own netlink.Addr) bool { return kernel.Addr(own.IP) == addr })
}

// packet holds the fields that a routing decision depends on. A packet with no input link is one that the namespace
// itself sends.
type packet struct {
	from, to netip.Addr
	input    int
	mark     uint32
}

// route is the kernel's routing decision for a packet. If err is set, it says why the packet would be dropped.
type route struct {
	err             error
	local           bool
	link, table     int
	gateway, source netip.Addr
	// entry is the route of the table that matched.
	entry netlink.Route
}

func (r *router) lookUp(p packet) route {
	options := netlink.RouteGetOptions{SrcAddr: p.from.AsSlice(), IifIndex: p.input, Mark: p.mark}
	found, err := r.handle.RouteGetWithOptions(p.to.AsSlice(), &options)
	if err != nil {
		return route{err: err}
	} else if len(found) == 0 {
		return route{err: unix.ENETUNREACH}
	}
	hop := found[0]
	answer := route{local: hop.Type == unix.RTN_LOCAL, link: hop.LinkIndex, table: hop.Table, gateway: kernel.Addr(hop.Gw),
		source: kernel.Addr(hop.Src)}
	if via, ok := hop.Via.(*netlink.Via); ok {
		answer.gateway = kernel.Addr(via.Addr)
	}
	options.FIBMatch = true
	if entries, _ := r.handle.RouteGetWithOptions(p.to.AsSlice(), &options); len(entries) > 0 {
		answer.entry = entries[0]
	}
	return answer
}

// uses reports whether the route may take a packet out of a link. A multipath route picks one for each flow.
func (r route) uses(link int) bool {
	return r.err == nil && (r.link == link || slices.Contains(linksOf(r.entry), link))
}

func linksOf(entry netlink.Route) []int {
	if len(entry.MultiPath) == 0 {
		return []int{entry.LinkIndex}
	}
	var links []int
	for _, hop := range entry.MultiPath {
		links = append(links, hop.LinkIndex)
	}
	return links
}

// remoteAddresses represent the internet in route look-ups. No packet is ever sent to them.
var remoteAddresses = kernel.PerFamily[[]string]{
	V4: []string{"192.88.99.254", "44.255.255.254", "150.0.0.254"},
	V6: []string{"2001:10::1", "2a0f:ffff::1", "2c0f:ffff::1"},
}

// maxDefaultRouteBits is the longest prefix that still counts as a default route. VPNs often split the default route
// into two or more wide routes.
const maxDefaultRouteBits = 6

// remoteAddress returns an address that only a default route would match.
func (r *router) remoteAddress(family kernel.Family) netip.Addr {
	for _, text := range *remoteAddresses.Of(family) {
		addr := netip.MustParseAddr(text)
		if found := r.lookUp(packet{to: addr}); found.err == nil && kernel.Prefix(found.entry.Dst).Bits() <= maxDefaultRouteBits {
			return addr
		}
	}
	return netip.MustParseAddr((*remoteAddresses.Of(family))[0])
}

// helpedByMark returns the rule whose mark would route a packet out of a link, if any.
// Only the firewall knows whether it sets that mark.
func (r *router) helpedByMark(p packet, link int) *netlink.Rule {
	for _, rule := range *r.rules.Of(kernel.FamilyOf(p.to)) {
		if p.mark = rule.Mark; rule.Mark != 0 && !rule.Invert && !uplink.Owns(rule) && r.lookUp(p).uses(link) {
			return &rule
		}
	}
	return nil
}

// ruleFor returns the first rule that leads to a table.
func (r *router) ruleFor(family kernel.Family, table int) (priority int, found bool) {
	for _, rule := range *r.rules.Of(family) {
		if rule.Table == table && !uplink.Owns(rule) {
			return max(rule.Priority, 0), true
		}
	}
	return 0, false
}

// ip returns the ip command for an address family.
func ip(family kernel.Family) string { return kernel.Pick(family, "ip", "ip -6") }

// command returns the ip command with which the operator can repeat a look-up.
func (r *router) command(p packet) string {
	text := "ip route get " + p.to.String()
	if p.from.IsValid() {
		text += " from " + p.from.String()
	}
	if p.input != 0 {
		text += " iif " + r.name(p.input)
	}
	return text
}

// describeRoute writes a route as `ip route` takes it.
func (r *router) describeRoute(entry netlink.Route) string {
	text := "default"
	if dst := kernel.Prefix(entry.Dst); dst.Bits() > 0 {
		text = dst.String()
	}
	if entry.Gw != nil {
		text += " via " + entry.Gw.String()
	}
	if entry.LinkIndex != 0 {
		text += " dev " + r.name(entry.LinkIndex)
	}
	if entry.Table != unix.RT_TABLE_MAIN {
		text += " table " + strconv.Itoa(entry.Table)
	}
	return text
}

// linkSetting reads a numeric sysctl of a link in the calling thread's namespace. It returns zero if the kernel lacks
// the sysctl.
func linkSetting(family kernel.Family, link, setting string) int {
	text, _ := kernel.LinkSysctl(kernel.Pick(family, "ipv4", "ipv6"), link, setting).Get()
	value, _ := strconv.Atoi(text)
	return value
}

// reversePathFilter returns the rp_filter in force on a link of the calling thread's namespace. IPv6 has none.
func reversePathFilter(family kernel.Family, link string) int {
	return max(linkSetting(family, "all", "rp_filter"), linkSetting(family, link, "rp_filter"))
}

// forwardingOff returns the setting that keeps the host from forwarding what arrives on a link, if any.
func forwardingOff(family kernel.Family, link string) kernel.Sysctl {
	// In IPv4, only the input link's setting matters. In IPv6, a link's own "forwarding" only decides whether it acts
	// as a router in neighbour discovery.
	if linkSetting(family, link, kernel.Pick(family, "forwarding", "force_forwarding")) != 0 {
		return ""
	} else if linkSetting(family, "all", "forwarding") == 0 {
		return kernel.Forwarding(family)
	}
	return kernel.Pick(family, kernel.LinkSysctl("ipv4", link, "forwarding"), "")
}
