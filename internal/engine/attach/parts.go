package attach

import (
	"slices"

	"github.com/cleatnet/cleat/internal/ledger"
)

// kind is what the engine does with one field of ledger.Parts. Each function gets the parts of a step that has the
// field, and is nil where the kind has nothing to do.
//
// A new kind of part is a field of ledger.Parts, a file part_NAME.go that returns its kind, and a line in kinds.
type kind struct {
	// in reports whether a step has a part of this kind.
	in func(ledger.Parts) bool

	// prepare does what must be in place before the container can send a packet, and make does the rest. An address
	// or a third party's call has neither: its method of Attachment records it and returns the answer.
	prepare, make func(*making, ledger.Parts) error

	// remove runs at the kind's stage of a removal. It must succeed if the part is gone, or was never made.
	remove func(*removal, ledger.Parts) error
	stage  stage
	// remote says that remove can wait for a third party or an API server.
	remote bool

	// check reports how the host differs from the part.
	check func(*hostSnapshot, *ledger.Record, ledger.Parts) error
	// repair waits for no other program. repairLocked needs a lock that a hung program may hold.
	repair, repairLocked func(*repairer, *ledger.Record, ledger.Parts) error
	// hostLink returns the link that the part rests on. Nothing can repair the part once that link is gone.
	hostLink func(ledger.Parts) ledger.HostLink

	// describe lists the part for `cleat inspect`.
	describe func(*description, ledger.Parts)
}

// stage says when a part is removed. Removal takes the stages in this order.
type stage int

const (
	// dependents still need the container's interface: other networks, chained plugins and DHCP leases.
	dependents stage = iota + 1
	// hostLinks and rules each wait for the kernel, so these two run side by side. ADD does the same.
	hostLinks
	rules
	// settings follow the host's link, since deleting that takes most of them along.
	settings
	// addresses are freed only if all else has gone, so that none is given out while a link or a rule may have it.
	addresses
)

// kinds returns every kind, in the order in which a step's parts are made. It is a function because removing a network
// group removes its members through this same table, and Go refuses a variable that refers to itself.
func kinds() []kind {
	return []kind{
		leasesKind(),
		fileKind(),
		ipamPluginKind(),
		chainedPluginKind(),
		dhcpKind(),
		pooledKind(),
		assignedKind(),
		groupKind(),
		loopbackKind(),
		vethKind(),
		sublinkKind(),
		tuningKind(),
		sourceRoutingKind(),
		vrfKind(),
		limitKind(),
		isolatedPortKind(),
		firewallKind(),
		retractionKind(),
	}
}

// kindsIn returns the kinds of a step's parts, in the order of making.
func kindsIn(parts ledger.Parts) []kind {
	return slices.DeleteFunc(kinds(), func(k kind) bool { return !k.in(parts) })
}

// isRemote reports whether removing a step can wait for a third party or an API server.
func isRemote(step ledger.Step) bool {
	return slices.ContainsFunc(kindsIn(step.Parts), func(k kind) bool { return k.remote })
}
