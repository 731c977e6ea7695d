package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A node's subnet can be drawn on by several networks at once, as during a
// switch from one plugin type to another. Each keeps its own store, which its
// GC and the reference plugins expect. They lease under one lock, and each passes over what the others hold.

// withSiblings completes a request that draws on the node's subnet.
func (e *Engine) withSiblings(request ipam.Request) ipam.Request {
	if node, _ := e.Ledger.Node(); node != nil && !request.NodeWide {
		request.NodeWide = slices.ContainsFunc(slices.Concat(request.Sets...), func(r ipam.Range) bool { return slices.ContainsFunc(node.Subnets, r.Subnet.Overlaps) })
	}
	if !request.NodeWide {
		return request
	}
	dirs := slices.Concat(ipam.StoresIn(ipam.DefaultDataDir), ipam.StoresIn(filepath.Dir(request.Store.Dir)))
	notes, _ := e.Ledger.AllShared()
	for _, made := range notes {
		dirs = append(dirs, made.Store)
	}
	slices.Sort(dirs)
	request.Siblings = slices.DeleteFunc(slices.Compact(dirs), func(dir string) bool { return dir == "" || dir == request.Store.Dir })
	return request
}

// Usage counts the leases in one of a request's sets, and its addresses.
func (e *Engine) Usage(request ipam.Request, set ipam.RangeSet) (used, size int, err error) {
	leases, err := ipam.ListAll(e.withSiblings(request))
	used, size = set.Usage(leases)
	return used, size, err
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
	census, err := e.freshCensus()
	if err != nil {
		return err
	}
	for _, gateway := range slices.DeleteFunc(former, census.Serves) {
		if removeErr := link.RemoveAddress(gateway.Bridge, gateway.Address); removeErr != nil {
			err = errors.Join(err, removeErr)
		} else {
			e.Report(ledger.Reaped, nil, fmt.Sprintf("removed %s from bridge %s: the node has another subnet now, and no container is left in that one", gateway.Address, gateway.Bridge))
		}
	}
	return err
}
