// Package reclaim finds what containers have left on the host, and judges whether they are dead.
// It removes nothing. An Observer gathers evidence, and Judge alone draws conclusions from it.
package reclaim

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// State is what the evidence says of an attachment.
type State string

// The states. Only the dead are reaped.
const (
	Alive State = "alive"
	Dead  State = "dead"
	// Broken is an attachment that has lost its link while its namespace lives.
	Broken State = "broken"
	// Unknown is an attachment that cannot be judged from here.
	Unknown State = "unknown"
)

// Evidence is all that is known of one attachment. Each string states a fact in an operator's words, and is empty if
// that fact does not hold.
type Evidence struct {
	// Elsewhere says why the caller cannot look.
	Elsewhere string
	// Recorded is set if the attachment has a record.
	Recorded bool
	// Omitted says that its runtime no longer lists it.
	Omitted string
	// Link says that one of its links lives, and LostLink that the link which it had is gone.
	Link, LostLink string
	// Deleted says that a DEL has freed what the record still names.
	Deleted string
	// Adding says that another program may be making the attachment now.
	Adding string
	// Doubt says what could not be seen.
	Doubt     string
	Namespace *Namespace
	Addresses []Address
}

// Namespace is the evidence about the namespace in a record.
type Namespace struct {
	ID   kernel.NamespaceID
	Path string
	// Known says that some namespace has the ID, and AtPath that Path leads to the right one.
	Known, AtPath bool
	Rebooted      bool
	// Successor is another namespace that has the ID now.
	Successor string
}

// Address is the evidence about one of a container's addresses.
type Address struct {
	Addr netip.Addr
	// Places are where the address is in use, and Others are the other attachments that are known to have it.
	Places, Others []string
	// Leased says that the attachment's own lease is still there, so that Others are on other networks.
	Leased bool
	// Bridge and Routed say how the host sees the network's containers. With neither, it cannot.
	Bridge string
	Routed bool
	// Hiding is a port of that network whose address is unknown.
	Hiding string
	// Ended says that the namespace in which the holder of its lease was last seen has ended.
	Ended string
}

// Judge returns an attachment's state, and the reason for it. Death needs proof, and any sign of life keeps it alive.
func Judge(e Evidence) (state State, reason string) {
	switch {
	case e.Elsewhere != "":
		return Unknown, e.Elsewhere
	case e.Omitted != "" && e.Recorded:
		return Dead, e.Omitted // A runtime may keep the namespace of a container that it has forgotten.
	case e.Link != "":
		return Alive, e.Link
	}
	for _, address := range e.Addresses {
		if len(address.Places) > len(address.Others) {
			return Alive, fmt.Sprintf("%s is in use at %s", address.Addr, strings.Join(address.Places, " and "))
		}
	}
	switch {
	case e.Adding != "":
		return Unknown, e.Adding
	case e.Omitted != "":
		return Dead, e.Omitted
	case e.Doubt != "":
		return Unknown, e.Doubt
	case e.Namespace != nil:
		return judgeNamespace(e, *e.Namespace)
	}
	var proofs []string
	if e.LostLink != "" {
		proofs = append(proofs, e.LostLink)
	}
	for _, address := range e.Addresses {
		vacant, reason := judgeAddress(address)
		if !vacant {
			return Unknown, reason
		}
		proofs = append(proofs, reason)
	}
	if len(proofs) == 0 {
		return Unknown, "it names no address or link to look for"
	}
	return Dead, strings.Join(proofs, "; ")
}

func judgeNamespace(e Evidence, ns Namespace) (State, string) {
	// The kernel gives an ID that it chose itself to the next namespace.
	reusable := !ns.ID.Random()
	switch {
	case !ns.Known:
		return Dead, fmt.Sprintf("the kernel no longer knows its namespace (ID %d)", ns.ID)
	case e.LostLink != "" && e.Deleted != "":
		return Dead, "its link is gone and " + e.Deleted
	case reusable && ns.Rebooted:
		return Dead, "the host has restarted since"
	case reusable && !ns.AtPath && ns.Successor != "":
		return Dead, fmt.Sprintf("its namespace's ID (%d) has passed to %s", ns.ID, ns.Successor)
	case reusable && !ns.AtPath:
		return Unknown, fmt.Sprintf("namespace ID %d may have been reused, and %s no longer leads to the container", ns.ID, ns.Path)
	case e.LostLink != "":
		return Broken, e.LostLink + ", while its namespace lives"
	}
	return Alive, ""
}

// judgeAddress reports whether the attachment provably lacks an address that it is not seen to use.
func judgeAddress(a Address) (vacant bool, reason string) {
	switch {
	case len(a.Others) > 0 && !a.Leased:
		return true, fmt.Sprintf("%s has passed to %s", a.Addr, a.Others[0])
	case a.Ended != "":
		return true, a.Ended
	case a.Hiding != "" && a.Bridge != "":
		return false, fmt.Sprintf("%s may be behind %s, a port of bridge %s whose address is unknown", a.Addr, a.Hiding, a.Bridge)
	case a.Hiding != "":
		return false, fmt.Sprintf("%s may be behind %s, which has no route and whose address is unknown", a.Addr, a.Hiding)
	case a.Bridge != "":
		return true, fmt.Sprintf("every port of bridge %s has another address than %s, which has no route of its own", a.Bridge, a.Addr)
	case a.Routed:
		return true, fmt.Sprintf("the network is routed, and %s has no route", a.Addr)
	}
	return false, fmt.Sprintf("the host cannot see who has %s, since the network is neither bridged nor routed", a.Addr)
}
