package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// RoutePods updates the routes in the flannel plugin's pods when the pod network has changed since their ADD.
func (e *Engine) RoutePods(node ledger.Node) error {
	records, err := e.Ledger.Records()
	for _, record := range records {
		if record.Veth() == nil || !e.Sees(record) ||
			!slices.ContainsFunc(record.Steps, func(step ledger.Step) bool { return step.Plugin == "flannel" && step.Done }) {
			continue
		}
		ns, _ := e.Enter(record)
		if ns == nil {
			continue
		}
		for _, subnet := range node.Subnets {
			routes := record.Veth().Routes
			at := slices.IndexFunc(routes, func(route cni.Route) bool {
				return subnet.Contains(route.Gateway) && kernel.Covers([]netip.Prefix{route.Dst}, subnet)
			})
			if at < 0 {
				continue
			}
			if routeErr := link.RouteNetworks(ns, record.IfName, routes[at].Gateway, node.Networks); routeErr != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", record, routeErr))
			}
		}
		ns.Close()
	}
	return err
}

// IsPods reports whether a gateway is Cleat's or Flannel's, and not that of another program's bridge.
func (e *Engine) IsPods(gateway link.Gateway) bool {
	if gateway.ForPods {
		return true
	}
	notes, _ := e.Ledger.AllShared()
	return slices.Contains(notes, ledger.Shared{Bridge: gateway.Bridge, Gateway: gateway.Address})
}

// RetireGateways takes the gateway of a subnet that the node has lost off its bridge, once no container uses it.
func (e *Engine) RetireGateways(networks, subnets []netip.Prefix) error {
	former, err := link.FormerGateways(networks, subnets)
	former = slices.DeleteFunc(former, func(gateway link.Gateway) bool { return !e.IsPods(gateway) })
	if len(former) == 0 {
		return err
	}
	scan, err := e.scanAddresses()
	if err != nil {
		return err
	}
	for _, gateway := range slices.DeleteFunc(former, scan.Serves) {
		if removeErr := link.RemoveAddress(gateway.Bridge, gateway.Address); removeErr != nil {
			err = errors.Join(err, removeErr)
		} else {
			e.Report(ledger.Reaped, nil, fmt.Sprintf("removed %s from bridge %s: the node has another subnet now, and no container is left in that one",
				gateway.Address, gateway.Bridge))
		}
	}
	return err
}
