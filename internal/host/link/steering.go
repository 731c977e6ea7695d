package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A VPN's routing table that is looked up before the main one also captures the packets for containers. So Cleat steers
// them: it adds a rule just before the VPN's, for a table with a route to each container's address. No other packet finds
// a route there, and one rule serves any number of containers.
//
// A host with no VPN rule gets no rule of Cleat's. The kernel puts a rule that names no priority before all others, so a
// rule of Cleat's would move the rules that wg-quick adds later ahead of Tailscale's.

// SteeringTable is the routing table with the routes to containers. Its number spells "cle" in ASCII, since other
// programs use all the small numbers.
const SteeringTable = 0x636c65

// steeringMetric returns a metric that is specific to the attachment, so that a late DEL does not delete the route of
// the address's next holder.
func steeringMetric(tag ledger.Tag) int {
	number, _ := strconv.ParseUint(string(tag[:7]), 16, 32) // A tag is hex.
	return int(number) + 1
}

// steeringProtocol is the only protocol whose rules systemd-networkd does not delete. The same goes for routes on
// a bridge that it manages.
const steeringProtocol = unix.RTPROT_KERNEL

func steeringRoute(addr netip.Addr, tag ledger.Tag) *netlink.Route {
	return &netlink.Route{
		Table: SteeringTable, Dst: kernel.IPNet(kernel.SingleIP(addr)), Priority: steeringMetric(tag),
		Scope: netlink.SCOPE_LINK, Protocol: steeringProtocol,
	}
}

// toward returns the bypasses that packets to an address need. It ignores what the other tables hold now, since a VPN can
// fill its table at any time.
func (r Rules) toward(addr netip.Addr) []Bypass {
	return r.Bypasses(func(rule netlink.Rule) bool {
		return rule.Dst == nil || rule.Invert || kernel.Prefix(rule.Dst).Contains(addr)
	})
}

// steering returns the positions of Cleat's look-up rules. It leaves out the copies that exemptions makes.
func (r Rules) steering() (own []Bypass) {
	for _, rule := range r {
		if rule.Table == SteeringTable && rule.Goto < 0 && rule.SuppressPrefixlen < 0 {
			own = append(own, Bypass{rule.Priority, kernel.Prefix(rule.Src)})
		}
	}
	return own
}

func (b Bypass) serves(other Bypass) bool {
	return b.Priority == other.Priority && (!b.Src.IsValid() || b.Src == other.Src)
}

// lacks returns the wanted bypasses that have no rule yet.
func (r Rules) lacks(wanted []Bypass) []Bypass {
	own := r.steering()
	return slices.DeleteFunc(slices.Clone(wanted), func(at Bypass) bool {
		return slices.ContainsFunc(own, func(have Bypass) bool { return have.serves(at) })
	})
}

// linkTo returns the link through which the host reaches a veth's address, and the host's own address there. It returns
// nil if the host does not route to the address, or does so in a VRF.
func linkTo(veth ledger.Veth, addr netip.Addr) (_ netlink.Link, source netip.Addr, _ error) {
	if veth.Routed != nil {
		port, err := Find(veth.Host)
		return port, source, err
	}
	holder, err := byName(veth.Bridge.GatewayLink())
	if holder == nil || holder.Attrs().MasterIndex != 0 {
		return nil, source, err
	}
	own := veth.Bridge.Gateways
	if len(own) == 0 {
		addresses, err := addressesOf(holder)
		if own = prefixes(addresses); err != nil {
			return nil, source, err
		}
	}
	if i := slices.IndexFunc(own, func(subnet netip.Prefix) bool { return subnet.Contains(addr) }); i >= 0 {
		return holder, own[i].Addr(), nil
	}
	return nil, source, nil
}

// Steer keeps the host's routing rules from diverting the packets for a veth's addresses. On most hosts it changes
// nothing. first is true if it had to add a rule, which means that other veths may need steering too.
func Steer(veth ledger.Veth, tag ledger.Tag, book *ledger.Ledger) (first bool, _ error) {
	for _, address := range veth.Addresses {
		addr, family := address.Addr(), kernel.FamilyOf(address.Addr())
		rules, err := GeneralRules(family)
		if err != nil {
			return first, err
		}
		wanted := rules.toward(addr)
		if len(wanted)+len(rules.steering()) == 0 {
			continue
		} else if len(wanted) > 0 {
			if routed, err := addSteeringRoute(veth, addr, tag); err != nil {
				return first, err
			} else if !routed {
				wanted = nil
			}
		}
		first = first || len(rules.lacks(wanted)) > 0
		if err := keepSteeringRules(family, wanted, book); err != nil {
			return first, err
		}
	}
	return first, nil
}

// addSteeringRoute adds the route to addr in SteeringTable. It returns false if the host does not route to addr.
func addSteeringRoute(veth ledger.Veth, addr netip.Addr, tag ledger.Tag) (bool, error) {
	by, source, err := linkTo(veth, addr)
	if by == nil {
		return false, err
	}
	route := steeringRoute(addr, tag)
	// IPv6 picks the link's best source address by itself, and refuses one that is still tentative.
	if route.LinkIndex = by.Attrs().Index; source.Is4() {
		route.Src = source.AsSlice()
	}
	if err := netlink.RouteReplace(route); err != nil {
		return false, fmt.Errorf("add the route to %s in table %d: %w", addr, SteeringTable, err)
	}
	return true, nil
}

// SyncSteering updates Cleat's routing rules to follow the host's, and removes each whose VPN rule is gone.
func SyncSteering(book *ledger.Ledger) (err error) {
	for _, family := range kernel.Families {
		err = errors.Join(err, keepSteeringRules(family, nil, book))
	}
	return err
}

// keepSteeringRules is SyncSteering for one family, and also adds rules at the wanted positions. It takes the lock only
// if there is something to change.
func keepSteeringRules(family kernel.Family, wanted []Bypass, book *ledger.Ledger) error {
	host, own, err := planSteering(family, wanted)
	if err != nil || rulesMatch(host, own) {
		return err
	}
	lock, err := book.LockSettings()
	if err != nil {
		return err
	}
	defer lock.Release()
	if host, own, err = planSteering(family, wanted); err != nil || rulesMatch(host, own) {
		return err
	}
	return replaceOwnRules(family, host, own)
}

// planSteering returns the rules that the host has, and those that Cleat should have.
func planSteering(family kernel.Family, wanted []Bypass) (host, own []rawRule, _ error) {
	rules, err := GeneralRules(family)
	if err != nil {
		return nil, nil, err
	}
	var places []Bypass
	others := rules.beforeMain()
	for _, at := range append(rules.steering(), wanted...) {
		needed := slices.ContainsFunc(others, func(other netlink.Rule) bool { return at.serves(bypassOf(other)) })
		if needed && !slices.ContainsFunc(places, func(have Bypass) bool { return have.serves(at) }) {
			places = append(slices.DeleteFunc(places, at.serves), at)
		}
	}
	host, err = listRules(family)
	return host, ownRules(host, places), err
}

// Unsteer removes a veth's routes from SteeringTable. The rules are shared, so they stay.
func Unsteer(veth ledger.Veth, tag ledger.Tag) (err error) {
	for _, address := range veth.Addresses {
		err = errors.Join(err, removeSteeringRoute(steeringRoute(address.Addr(), tag)))
	}
	return err
}

// UnsteerTags is Unsteer for attachments whose records are lost.
func UnsteerTags(tags []ledger.Tag) error {
	metrics := map[int]bool{}
	for _, tag := range tags {
		metrics[steeringMetric(tag)] = true
	}
	return removeSteeringRoutes(func(route netlink.Route) bool { return metrics[route.Priority] })
}

func removeSteeringRoutes(selected func(netlink.Route) bool) error {
	routes, err := allRoutes()
	for _, route := range routes {
		if route.Flags = 0; isSteering(route) && selected(route) {
			err = errors.Join(err, removeSteeringRoute(&route))
		}
	}
	return err
}

func removeSteeringRoute(route *netlink.Route) error {
	if err := netlink.RouteDel(route); err != nil && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete the route to %s in table %d: %w", route.Dst, SteeringTable, err)
	}
	return nil
}

func isSteering(route netlink.Route) bool { return route.Table == SteeringTable }

// hostRoutes lists the routes of all tables except SteeringTable, which only repeats some of them.
func hostRoutes() ([]netlink.Route, error) {
	routes, err := allRoutes()
	return slices.DeleteFunc(routes, isSteering), err
}

// Steers reports whether the host has any steering rule or route.
func Steers() bool {
	routes, _ := allRoutes()
	return slices.ContainsFunc(routes, isSteering) || slices.ContainsFunc(kernel.Families, func(family kernel.Family) bool {
		rules, _ := listRules(family)
		return slices.ContainsFunc(rules, rawRule.isOwn)
	})
}

// RemoveSteering removes all steering rules and routes.
func RemoveSteering() error {
	err := removeSteeringRoutes(func(netlink.Route) bool { return true })
	for _, family := range kernel.Families {
		rules, listErr := listRules(family)
		err = errors.Join(err, listErr, replaceOwnRules(family, rules, nil))
	}
	return err
}

// checkSteering reports each address whose packets a routing rule may divert.
func (s *Snapshot) checkSteering(f *faults, veth ledger.Veth) {
	for _, address := range veth.Addresses {
		addr := address.Addr()
		rules := *s.rules.Of(kernel.FamilyOf(addr))
		wanted := rules.toward(addr)
		if len(wanted) == 0 {
			continue
		}
		if by, _, _ := linkTo(veth, addr); by != nil {
			lacking := rules.lacks(wanted)
			f.unless(len(lacking) == 0 && s.steered[onLink{by.Attrs().Index, kernel.SingleIP(addr)}],
				"the routing rule %d takes the packets for %s to another table first", append(lacking, wanted...)[0].Priority+1, addr)
		}
	}
}
