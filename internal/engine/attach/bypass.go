package attach

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A container with a second network, such as a macvlan, answers that network's machines directly. Only the host can translate
// a reply from a published port, so those clients are masqueraded. Source routing in the container would keep their addresses,
// but fails for a UDP server on the wildcard address, which takes its reply's source from the route.

// lockAccess says how to lock the attachment that has a container's ports.
type lockAccess func(ledger.Tag) ledger.Access

func tryOnly(ledger.Tag) ledger.Access { return ledger.Try }

// changesReplies reports whether a step publishes ports, or may lead their replies another way.
func changesReplies(step ledger.Step) bool {
	return step.Firewall != nil && step.Firewall.Ports != nil ||
		step.Sublink != nil || step.Delegate != nil || step.SourceRouting != nil || step.VRF != nil
}

func hasBypassing(record *ledger.Record) bool {
	return slices.ContainsFunc(record.Firewalls(), func(part ledger.Firewall) bool {
		return part.Ports != nil && slices.ContainsFunc(part.Ports.Targets, func(t ledger.Target) bool { return len(t.Bypassing) > 0 })
	})
}

// followSiblings calls followRoutes for each attachment that publishes one of a container's addresses.
func (e *Engine) followSiblings(record *ledger.Record, addresses []netip.Addr, access lockAccess) {
	var tags []ledger.Tag
	for _, addr := range addresses {
		holders, _ := e.Ledger.Holders(ledger.Published.Claim(addr))
		tags = append(tags, holders...)
	}
	for _, tag := range slices.Compact(slices.Sorted(slices.Values(tags))) {
		if sibling, _ := e.Ledger.Load(tag); sibling != nil && sibling.ContainerID == record.ContainerID {
			e.followRoutes(sibling, access)
		}
	}
}

// afterAdd follows the routes of a container that now has several networks. For any other it costs one list of addresses.
func (e *Engine) afterAdd(record *ledger.Record, ns *kernel.Namespace, access lockAccess) {
	if addresses, _ := link.ContainerAddresses(ns); len(addresses) > 1 {
		e.followSiblings(record, slices.Concat(addresses...), access)
	}
}

// afterDel follows the routes of a container that has lost a network, and may keep others.
func (e *Engine) afterDel(record *ledger.Record) {
	if !slices.ContainsFunc(record.Steps, func(step ledger.Step) bool { return step.Sublink != nil }) {
		return
	}
	if ns := e.Namespace(record); ns != nil {
		defer ns.Close()
		addresses, _ := link.ContainerAddresses(ns)
		// The call that has the lock may be waiting for this one.
		e.followSiblings(record, slices.Concat(addresses...), tryOnly)
	}
}

// followRoutes masquerades just those clients of a record's ports whose replies would bypass the host. A failure is logged,
// and left for the next CHECK or repair.
func (e *Engine) followRoutes(record *ledger.Record, access lockAccess) {
	if !slices.ContainsFunc(record.Firewalls(), func(part ledger.Firewall) bool { return part.Ports != nil }) || !e.Sees(record) {
		return
	}
	ns := e.Namespace(record)
	if ns == nil {
		return
	}
	defer ns.Close()
	changed, err := setBypassing(record, ns)
	if changed {
		err = e.storeBypassing(record, ns, access(record.Tag()))
	}
	if unlessBusy(err) != nil {
		e.Report(ledger.Warned, record, "could not masquerade the clients on the container's other networks: "+err.Error())
	}
}

// storeBypassing looks again under the attachment's lock, and changes its record and its rules.
func (e *Engine) storeBypassing(seen *ledger.Record, ns *kernel.Namespace, access ledger.Access) error {
	l, err := e.lock(seen.Tag(), access)
	if err != nil {
		return err
	}
	defer l.unlock()
	record, err := e.loadLatest(seen.Tag())
	if record == nil || !record.Created.Equal(seen.Created) || slices.ContainsFunc(record.Steps, unfinished) {
		return err
	}
	changed, err := setBypassing(record, ns)
	if changed {
		err = errors.Join(err, e.Firewall.Amend(record))
	}
	return err
}

// setBypassing brings the targets of a record in line with its container's routes. It does not save the record.
func setBypassing(record *ledger.Record, ns *kernel.Namespace) (changed bool, err error) {
	var gateways []netip.Addr
	if veth := record.Veth(); veth != nil && veth.Routed != nil {
		gateways = veth.Routed.Gateways
	}
	for _, part := range record.Firewalls() {
		if part.Ports == nil || part.Ports.SNAT == "" {
			continue
		}
		for i, target := range part.Ports.Targets {
			clients, findErr := link.BypassingClients(ns, record.IfName, target.Address)
			if err = errors.Join(err, findErr); len(clients) > 0 {
				err = errors.Join(err, link.RouteToHost(ns, record.IfName, target.Address.Addr(), gateways))
			}
			if findErr == nil && part.Ports.SNAT == ledger.SNATHairpin && !slices.Equal(clients, target.Bypassing) {
				part.Ports.Targets[i].Bypassing, changed = clients, true
			}
		}
	}
	return changed, err
}
