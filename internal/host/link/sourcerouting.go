package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	firstSourceTable = 100
	// usualMetricV6 is what the kernel gives an IPv6 route that names no metric.
	usualMetricV6 = 1024
)

// SourceRequest describes the source-based routing that the sbr plugin is asked for.
type SourceRequest struct {
	IPs []cni.IP
	// Table, if set, is a table that the administrator manages. Only rules are added then, and no route is changed.
	Table *int
	// Gateways override the gateways in IPs, and the interface's default routes.
	Gateways kernel.PerFamily[netip.Addr]
	// Hints keeps the routes to the addresses' own subnets in the main table.
	Hints bool
}

// PlanSourceRouting works out the rules and routes for a request, and changes nothing.
func PlanSourceRouting(ns *kernel.Namespace, ifName string, request SourceRequest) (plan ledger.SourceRouting, _ error) {
	err := ns.Do(func() error {
		inner, err := requireLink(ifName)
		if err != nil {
			return fmt.Errorf("in the container: %w", err)
		}
		routes, routesErr := routesOf(inner, unix.RT_TABLE_MAIN)
		nextTable, err := freeTables(firstSourceTable)
		plan = request.plan(routes, nextTable)
		plan.Index = inner.Attrs().Index
		return errors.Join(routesErr, err)
	})
	return plan, err
}

func (r SourceRequest) plan(routes []ledger.Route, nextTable func() int) (plan ledger.SourceRouting) {
	for _, ip := range r.IPs {
		if r.Table != nil {
			plan.Rules = append(plan.Rules, ledger.SourceRule{From: ip.Address.Addr(), Table: *r.Table})
			continue
		}
		rule := ledger.SourceRule{From: ip.Address.Addr(), Table: nextTable()}
		plan.Rules, plan.Removed = append(plan.Rules, rule), routes
		plan.Added = append(plan.Added, inTable(rule.Table, r.routesFor(ip, routes))...)
		for _, route := range routes {
			// Direct routes stay too: a routed interface reaches its subnet only by the one to its gateway.
			subnet := route.Dst == ip.Address.Masked()
			direct := !route.Gateway.IsValid() &&
				(*route.Scope == unix.RT_SCOPE_LINK && !route.Source.IsValid() || route.Dst == kernel.SingleIP(ip.Gateway))
			added := slices.ContainsFunc(plan.Added, func(kept ledger.Route) bool {
				return kept.Dst == route.Dst && *kept.Table == *route.Table
			})
			if r.Hints && (subnet || direct) && !added {
				if subnet {
					route.Source = rule.From
				}
				plan.Added = append(plan.Added, route)
			}
		}
	}
	return plan
}

// routesFor returns the routes for the table of one address: those that can carry its packets.
func (r SourceRequest) routesFor(ip cni.IP, routes []ledger.Route) (own []ledger.Route) {
	family := kernel.FamilyOf(ip.Address.Addr())
	override, hasDefault := *r.Gateways.Of(family), false
	for _, route := range routes {
		isDefault := route.Dst.Bits() == 0
		// A link-local gateway, such as a routed pod's, is in no address's subnet but can still be used. If it was
		// advertised by a router, IPAM's gateway takes precedence.
		linkLocal := route.Gateway.IsLinkLocalUnicast() && (route.Protocol != unix.RTPROT_RA || !ip.Gateway.IsValid())
		fits := ip.Address.Contains(route.Source) || ip.Address.Contains(route.Gateway) || linkLocal ||
			!route.Source.IsValid() && !route.Gateway.IsValid()
		if fits && kernel.FamilyOf(route.Dst.Addr()) == family && (!isDefault || !override.IsValid()) {
			// A default route with a metric of its own does not replace the route through IPAM's gateway.
			own, hasDefault = append(own, route), hasDefault || isDefault && route.Priority == kernel.Pick(family, 0, usualMetricV6)
		}
	}
	if !override.IsValid() && !hasDefault {
		override = ip.Gateway
	}
	if override.IsValid() {
		own = append(own, ledger.Route{Route: cni.Route{Dst: netip.PrefixFrom(family.Any(), 0), Gateway: override}})
	}
	return own
}

func ruleRequest(rule ledger.SourceRule) *netlink.Rule {
	request := netlink.NewRule()
	request.Src, request.Table = kernel.IPNet(kernel.SingleIP(rule.From)), rule.Table
	return request
}

// RouteBySource carries out a plan from PlanSourceRouting.
func RouteBySource(ns *kernel.Namespace, plan ledger.SourceRouting) error {
	return ns.Do(func() error {
		inner, err := netlink.LinkByIndex(plan.Index)
		if err != nil {
			return fmt.Errorf("look up the container's interface: %w", err)
		}
		for _, rule := range plan.Rules {
			if err := netlink.RuleAdd(ruleRequest(rule)); errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) {
				return cni.UnsupportedField.Errorf("add a routing rule: %w; the kernel needs CONFIG_IP_MULTIPLE_TABLES and CONFIG_IPV6_MULTIPLE_TABLES", err)
			} else if err != nil {
				return fmt.Errorf("add the rule for %s: %w", rule.From, err)
			}
		}
		// The kernel looks up a new route's gateway in the main table, so the old routes must stay there
		// until the new ones are added.
		own := slices.DeleteFunc(slices.Clone(plan.Added), ledger.Route.InMainTable)
		if err := addRoutes(inner, own); err != nil {
			return err
		} else if err := deleteRoutes(inner, plan.Removed); err != nil {
			return err
		}
		return addRoutes(inner, slices.DeleteFunc(slices.Clone(plan.Added), func(route ledger.Route) bool {
			return !route.InMainTable()
		}))
	})
}

// StopRoutingBySource removes the rules, and moves the routes back if the interface is still there.
func StopRoutingBySource(ns *kernel.Namespace, plan ledger.SourceRouting) error {
	return ns.Do(func() (err error) {
		if inner, _ := netlink.LinkByIndex(plan.Index); inner != nil {
			err = deleteRoutes(inner, plan.Added)
			// The error is dropped, since the container may have set the interface down or changed its addresses.
			_ = addRoutes(inner, plan.Removed)
		}
		for _, rule := range plan.Rules {
			delErr := netlink.RuleDel(ruleRequest(rule))
			unsupported := errors.Is(delErr, unix.EOPNOTSUPP) || errors.Is(delErr, unix.EAFNOSUPPORT)
			if delErr != nil && !errors.Is(delErr, unix.ENOENT) && !unsupported {
				err = errors.Join(err, fmt.Errorf("delete the rule for %s: %w", rule.From, delErr))
			}
		}
		return err
	})
}

// CheckSourceRouting reports each address that has no rule, or whose rule leads to a table that
// Cleat chose and that is empty.
func CheckSourceRouting(ns *kernel.Namespace, request SourceRequest) error {
	return ns.Do(func() error {
		rules, rulesErr := allRules()
		routes, err := allRoutes()
		f := faults{rulesErr, err}
		for _, ip := range request.IPs {
			f.unless(slices.ContainsFunc(rules, func(rule netlink.Rule) bool {
				if kernel.Prefix(rule.Src) != kernel.SingleIP(ip.Address.Addr()) {
					return false
				} else if request.Table != nil {
					return rule.Table == *request.Table
				}
				return slices.ContainsFunc(routes, func(route netlink.Route) bool { return route.Table == rule.Table })
			}), "the container has no routing table for packets from %s", ip.Address.Addr())
		}
		return errors.Join(f...)
	})
}
