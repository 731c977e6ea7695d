package attach

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
	"github.com/cleatnet/cleat/internal/shape"
)

// State is what the evidence says of an attachment.
type State string

// The states. Only the dead are reaped.
const (
	Alive State = "alive"
	Dead  State = "dead"
	// Broken has lost its link while its namespace lives.
	Broken State = "broken"
	// Unknown cannot be judged from here.
	Unknown State = "unknown"
)

// Judge returns an attachment's state, and the evidence unless it is alive.
func (e *Engine) Judge(record *ledger.Record) (state State, evidence string) {
	if !e.judges(record) {
		return Unknown, "it was attached from another network namespace"
	} else if record.Sandbox == nil {
		return Unknown, "its address was leased with no namespace"
	} else if evidence := e.dead(record); evidence != "" {
		return Dead, evidence
	}
	if !record.Sandbox.ID.Random() && !e.confirmed(record) {
		return Unknown, fmt.Sprintf("namespace ID %d may have been reused, and %s no longer leads to the container", record.Sandbox.ID, record.Sandbox.Path)
	}
	if veth := record.Veth(); veth != nil && !hasLink(record) {
		return Broken, fmt.Sprintf("its link %s is gone, while its namespace lives", veth.Host.Name)
	}
	return Alive, ""
}

// judges reports whether the record's namespace ID can be looked up from here.
// What an earlier epoch left is also the business of the current epoch's host.
func (e *Engine) judges(record *ledger.Record) bool {
	if record.Epoch.Host.Matches(e.host) {
		return true
	}
	return record.Epoch.ID != e.epoch.ID && e.epoch.Host.Matches(e.host) && !e.outlives(record.Epoch) && !e.atPath(record)
}

// outlives reports whether the namespace that was host in another epoch lives on
// beside the caller's, which then shares its disk but not its RunDir.
func (e *Engine) outlives(other ledger.Epoch) bool {
	if _, known := e.otherHosts[other.Host]; !known {
		e.otherHosts[other.Host] = other.Initial && !e.epoch.Initial || other.Host.Inhabited()
	}
	return e.otherHosts[other.Host]
}

// isHost reports whether what no record speaks for can be judged from here.
func (e *Engine) isHost() bool {
	entries, _ := e.Ledger.All()
	return e.epoch.Host.Matches(e.host) && !slices.ContainsFunc(entries, func(entry ledger.Entry) bool {
		return entry.Record != nil && entry.Record.Epoch.ID != e.epoch.ID && !e.judges(entry.Record)
	})
}

// dead returns the proof that an attachment is dead, or "" if there is none.
func (e *Engine) dead(record *ledger.Record) (evidence string) {
	sandbox := record.Sandbox
	if sandbox == nil || !e.judges(record) {
		return ""
	}
	if known, err := sandbox.ID.Known(); err != nil {
		return ""
	} else if !known {
		return fmt.Sprintf("the kernel no longer knows its namespace (ID %d)", sandbox.ID)
	}
	if deletedByAnother(record) {
		return "its link is gone and its lease was freed, as by another plugin's DEL"
	}
	// The ID is in use. If the kernel chose it, that may be by a successor.
	switch {
	case sandbox.ID.Random(), hasLink(record):
		return ""
	case e.epoch.RebootedSince(record.Epoch):
		return "the host has restarted since"
	case e.atPath(record):
		return ""
	}
	if successor := e.successor(record); successor != "" {
		return fmt.Sprintf("its namespace's ID (%d) has passed to %s", sandbox.ID, successor)
	}
	return ""
}

func deletedByAnother(record *ledger.Record) bool {
	leases := record.Leases()
	return leases != nil && record.Veth() != nil && !slices.ContainsFunc(record.Steps, unfinished) &&
		ipam.Lost(*leases, ipam.OwnerOf(record.Key)) && !hasLink(record)
}

// successor names another namespace that has the record's ID now, if one can be found.
func (e *Engine) successor(record *ledger.Record) string {
	old := *record.Sandbox
	succeeds := func(other *ledger.Sandbox) bool {
		return other != nil && other.ID == old.ID && !other.Matches(old.Identity)
	}
	if succeeds(e.arriving) {
		return e.arriving.Path
	}
	entries, _ := e.Ledger.All()
	for _, entry := range entries {
		if other := entry.Record; other != nil && other.Epoch.ID == e.epoch.ID && other.Epoch.Host.Matches(e.host) &&
			succeeds(other.Sandbox) && (other.Created.After(record.Created) || e.confirmed(other)) {
			return other.String()
		}
	}
	// Runtimes pin their namespaces side by side.
	paths := []string{old.Path}
	if !strings.HasPrefix(old.Path, "/proc/") {
		paths, _ = filepath.Glob(filepath.Join(filepath.Dir(old.Path), "*"))
	}
	for _, path := range paths {
		if ns, found := look(path); ns != nil {
			if ns.Close(); succeeds(&found) {
				return path
			}
		}
	}
	return ""
}

// look opens whatever namespace is at path now, and returns nil if there is none.
func look(path string) (*kernel.Namespace, ledger.Sandbox) {
	ns, err := kernel.OpenNamespace(path)
	if err != nil {
		return nil, ledger.Sandbox{}
	}
	id, idErr := ns.ID()
	identity, err := ns.Identity()
	if errors.Join(idErr, err) != nil {
		ns.Close()
		return nil, ledger.Sandbox{}
	}
	return ns, ledger.Sandbox{Path: path, ID: id, Identity: identity}
}

// atPath reports whether the record's path may still lead to its namespace.
func (e *Engine) atPath(record *ledger.Record) bool {
	if record.Sandbox == nil {
		return false
	}
	ns, found := look(record.Sandbox.Path)
	if ns == nil {
		return false
	}
	ns.Close()
	// Another namespace knows it by another ID.
	return found.Matches(record.Sandbox.Identity) && (found.ID == record.Sandbox.ID || !record.Epoch.Host.Matches(e.host))
}

func hasLink(record *ledger.Record) bool {
	veth := record.Veth()
	if veth == nil {
		return false
	}
	found, err := link.Find(veth.Host)
	return found != nil || err != nil
}

func (e *Engine) confirmed(record *ledger.Record) bool { return hasLink(record) || e.atPath(record) }

// enter opens a record's namespace, or returns nil if its path leads elsewhere.
// certain is false where nothing but reusable numbers vouch for it.
func (e *Engine) enter(record *ledger.Record) (ns *kernel.Namespace, certain bool) {
	if record.Sandbox == nil || e.epoch.RebootedSince(record.Epoch) {
		return nil, false
	}
	ns, found := look(record.Sandbox.Path)
	if ns != nil && !found.Same(*record.Sandbox) {
		ns.Close()
		return nil, false
	}
	return ns, found.ID.Random() || found.Cookie != 0 && record.Sandbox.Cookie != 0
}

// deadWithoutRecord is dead for an attachment whose record is torn or lost.
func (e *Engine) deadWithoutRecord(tag ledger.Tag) (evidence string) {
	if _, found, err := link.RecoverVeth(tag); found || err != nil || !e.isHost() || shape.InUse(link.NewIFB(tag).Name) {
		return ""
	}
	evidence = "it has no readable record and no link"
	addresses, err := e.Firewall.Addresses(tag)
	if err != nil {
		return ""
	} else if len(addresses) == 0 {
		return evidence
	}
	census, err := e.census()
	if err != nil {
		return ""
	}
	entries, _ := e.Ledger.All()
	for _, addr := range addresses {
		// The ADD that wants its port may have been given its address.
		if !census.Crowded(addr) && slices.ContainsFunc(entries, func(entry ledger.Entry) bool {
			return entry.Record != nil && entry.Record.Has(addr) && e.confirmed(entry.Record)
		}) {
			evidence += fmt.Sprintf(", and %s has passed to another container", addr)
			continue
		}
		vacant, why := census.Vacant(addr, link.NetworkOf(addr))
		if !vacant {
			return ""
		}
		evidence += ", and " + why
	}
	return evidence
}

func (e *Engine) census() (*link.Census, error) {
	entries, err := e.Ledger.All()
	if err != nil {
		return nil, err
	}
	var veths []ledger.Veth
	for _, entry := range entries {
		if entry.Record != nil && entry.Record.Veth() != nil {
			veths = append(veths, *entry.Record.Veth())
		}
	}
	return link.TakeCensus(veths)
}

func isNewer(err error) bool   { return errors.Is(err, ledger.ErrNewerFormat) }
func isDamaged(err error) bool { return errors.Is(err, ledger.ErrDamaged) }
