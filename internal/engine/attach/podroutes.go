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

// RoutePods keeps the flannel plugin's pods routed to a pod network that has changed since their ADD.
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
