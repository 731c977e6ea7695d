package reclaim

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Verdict judges a record. omitted, if not empty, says that the container's runtime no longer lists it.
func (o *Observer) Verdict(record *ledger.Record, omitted string) (State, string) {
	state, reason := Judge(o.evidenceOf(record, omitted, true))
	if state == Alive {
		reason = ""
	}
	return state, reason
}

// Death returns the proof that a record's container is dead, or "" if there is none. It is quicker than Verdict for the living.
func (o *Observer) Death(record *ledger.Record, omitted string) string {
	if state, reason := Judge(o.evidenceOf(record, omitted, false)); state == Dead {
		return reason
	}
	return ""
}

// evidenceOf gathers evidence until the verdict is settled. Unless whole is set, it gathers too little to tell a
// broken attachment from a living one.
func (o *Observer) evidenceOf(record *ledger.Record, omitted string, whole bool) Evidence {
	e, sandbox := Evidence{Recorded: true, Omitted: omitted}, record.Sandbox
	if !o.Sees(record) {
		e.Elsewhere = "it was attached from another network namespace"
		return e
	} else if sandbox == nil {
		e.Doubt = "its address was leased with no namespace"
		return e
	}
	known, err := sandbox.ID.Known()
	if err != nil {
		e.Doubt = err.Error()
	}
	ns := &Namespace{ID: sandbox.ID, Path: sandbox.Path, Known: known, Rebooted: o.Epoch.RebootedSince(record.Epoch)}
	if e.Namespace, e.Deleted = ns, o.deleted(record); omitted != "" || !whole && known && sandbox.ID.Random() && e.Deleted == "" {
		return e
	}
	if veth := record.Veth(); veth != nil {
		o.lookForVeth(&e, record.Tag(), veth.Host)
	} else if !known && !ns.Rebooted {
		o.lookInOtherNamespaces(&e, record)
	}
	if group := record.Group(); group != nil && !known {
		for _, member := range group.Members {
			e.Link = cmp.Or(e.Link, o.memberLink(record, member))
		}
	}
	if e.Link == "" && known && !sandbox.ID.Random() && !ns.Rebooted {
		if ns.AtPath = o.AtPath(record); !ns.AtPath {
			ns.Successor = o.successor(record)
		}
	}
	return e
}

// memberLink returns the sign of life of one of a pod's networks, if any. Reaping the pod's record would take that network
// along, even if the record came from a backup and the network is that of a later container with the same ID.
func (o *Observer) memberLink(parent *ledger.Record, member ledger.Member) string {
	switch other, _, _ := o.Ledger.Latest(member.Tag()); {
	case other == nil:
		scan, err := o.Addresses()
		if lives, _ := vethWithTagLives(member.Tag()); lives || err == nil && scan.SublinkWithTagAt(member.Tag()) != "" {
			return "its link on network " + member.Network + " lives"
		}
	case other.Group() != nil, other.Sandbox == nil:
	case other.Sandbox.Same(*parent.Sandbox):
		return o.evidenceOf(other, "", true).Link
	case other.Parent != nil && *other.Parent == parent.Key && o.Death(other, "") == "":
		return "a later container with its ID is on network " + member.Network
	}
	return ""
}

func (o *Observer) deleted(record *ledger.Record) string {
	switch leases := record.Leases(); {
	case record.Veth() == nil, slices.ContainsFunc(record.Steps, func(step ledger.Step) bool { return !step.Done }):
	case leases != nil && ipam.LostAny(*leases, ipam.OwnerOf(record.Key)):
		return "its lease was freed, as by another plugin's DEL"
	case record.Saved != 0 && record.Epoch.ID == o.Epoch.ID && !o.Ledger.HasCopy(record.Tag()):
		return "its record has outlived its DEL, as in a backup or on a read-only disk"
	}
	return ""
}

// lookForVeth takes any link with the tag for a sign of life, since that of a later container with the same ID would be
// torn down too. So does lookInOtherNamespaces.
func (o *Observer) lookForVeth(e *Evidence, tag ledger.Tag, host ledger.HostLink) {
	lives, err := link.VethAlive(host)
	if !lives && err == nil {
		lives, err = vethWithTagLives(tag)
	}
	switch {
	case err != nil:
		e.Doubt = err.Error()
	case lives:
		e.Link = "its link " + host.Name + " lives"
	default:
		e.LostLink = fmt.Sprintf("its link %s is gone", host.Name)
	}
}

// LeasesOfOthers returns those of a record's leases whose file names another container, although only the record's own
// interface has the address.
func (o *Observer) LeasesOfOthers(record *ledger.Record) (wrong ledger.Leases) {
	leases := record.Leases()
	if leases == nil || !o.Sees(record) || !ipam.NamesAnother(*leases, ipam.OwnerOf(record.Key)) || o.Ledger.InFlight(record.Tag()) {
		return wrong
	}
	scan, err := o.Addresses()
	if sub := record.Sublink(); err != nil || !HasLink(record) && (sub == nil || scan.SublinkAt(sub.Mark) == "") {
		return wrong
	}
	wrong.Store = leases.Store
	for _, address := range leases.Addresses {
		one := ledger.Leases{Store: leases.Store, Addresses: []netip.Prefix{address}}
		if len(scan.Places(address.Addr())) <= 1 && ipam.NamesAnother(one, ipam.OwnerOf(record.Key)) {
			wrong.Addresses = append(wrong.Addresses, address)
		}
	}
	return wrong
}

// lookInOtherNamespaces looks for an interface that is not a veth of Cleat's. It may have been moved before its first
// namespace ended.
func (o *Observer) lookInOtherNamespaces(e *Evidence, record *ledger.Record) {
	sub, addresses := record.Sublink(), record.Addresses()
	leases := ledger.Leases{Store: ledger.Store{Dir: filepath.Join(ipam.DefaultDataDir, record.Network)}, Addresses: addresses}
	if own := record.Leases(); own != nil {
		leases = *own
	}
	// Without its lease, an address that is in use may be anybody's.
	if sub == nil && ipam.Lost(leases, ipam.OwnerOf(record.Key)) {
		return
	}
	scan, err := o.Addresses()
	if err != nil {
		e.Doubt = err.Error()
		return
	} else if sub != nil {
		if path := scan.SublinkWithTagAt(record.Tag()); path != "" {
			e.Link = "its interface is in " + path
		}
		return
	}
	for _, address := range addresses {
		one := Address{Addr: address.Addr(), Places: scan.Places(address.Addr())}
		if len(one.Places) == 0 {
			continue
		}
		for _, other := range o.Records() {
			if other.Key != record.Key && other.Has(one.Addr) && o.Confirmed(other) {
				one.Others = append(one.Others, other.String())
			}
		}
		e.Addresses = append(e.Addresses, one)
	}
}

// successor names another namespace that has the record's ID now, if one can be found.
func (o *Observer) successor(record *ledger.Record) string {
	old := *record.Sandbox
	succeeds := func(other *ledger.Sandbox) bool {
		return other != nil && other.ID == old.ID && !other.Matches(old.Identity)
	}
	if succeeds(o.Arriving) {
		return o.Arriving.Path
	}
	for _, other := range o.Records() {
		if other.Epoch.ID == o.Epoch.ID && other.Epoch.Host.Matches(o.Host) &&
			succeeds(other.Sandbox) && (other.Follows(record) || o.Confirmed(other)) {
			return other.String()
		}
	}
	// Runtimes pin their namespaces side by side. The host gets an ID too, when it lists a container's links by ID.
	pattern := filepath.Join(filepath.Dir(old.Path), "*")
	if strings.HasPrefix(old.Path, "/proc/") {
		pattern = old.Path
	}
	for _, found := range slices.Concat(o.namespacesAt(pattern), o.namespacesAt("/proc/thread-self/ns/net")) {
		if succeeds(&found) {
			return found.Path
		}
	}
	return ""
}

func (o *Observer) namespacesAt(pattern string) []ledger.Sandbox {
	if _, known := o.pinned[pattern]; !known {
		paths, _ := filepath.Glob(pattern)
		o.pinned[pattern] = nil
		for _, path := range paths {
			if ns, found := Look(path); ns != nil {
				ns.Close()
				o.pinned[pattern] = append(o.pinned[pattern], found)
			}
		}
	}
	return o.pinned[pattern]
}
