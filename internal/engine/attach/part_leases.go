package attach

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// leasesKind is addresses from host-local's files.
func leasesKind() kind {
	return kind{
		in:     func(p ledger.Parts) bool { return p.Leases != nil },
		remove: (*removal).releaseLeases,
		stage:  addresses,
		check: func(_ *hostSnapshot, record *ledger.Record, p ledger.Parts) error {
			return ipam.Check(*p.Leases, ipam.OwnerOf(record.Key))
		},
		repairLocked: (*repairer).repairLeases,
		describe: func(d *description, p ledger.Parts) {
			for _, address := range p.Leases.Addresses {
				d.add("lease", "", "%s", filepath.Join(p.Leases.Dir, address.Addr().String()))
			}
		},
	}
}

// Lease reserves addresses. If other attachments are in the way, the ADD is tried again once the dead among them are
// reaped.
func (a *Attachment) Lease(request ipam.Request) (ips []cni.IP, err error) {
	request = a.withSiblings(request)
	request.Preferred, request.Imported = a.previous, a.imported[request.Store.Dir]
	if _, err := os.Stat(request.Store.Dir); errors.Is(err, fs.ErrNotExist) {
		a.Ledger.NoteShared(ledger.Shared{Store: request.Store.Dir})
	}
	if request.NodeWide {
		lock, err := a.Ledger.LockSubnet()
		if err != nil {
			return nil, err
		}
		defer lock.Release()
		request = a.withSiblings(request) // Another network may have made its store meanwhile.
	}
	if err = errReplaced; !a.replaced {
		ips, err = a.stores().Reserve(request, ipam.OwnerOf(a.record.Key), func(ips []cni.IP) error {
			leases := &ledger.Leases{Store: request.Store}
			for _, ip := range ips {
				leases.Addresses = append(leases.Addresses, ip.Address)
			}
			return a.note(ledger.Parts{Leases: leases})
		})
	}
	if errors.Is(err, ledger.ErrUnverified) || errors.Is(err, errReplaced) {
		return nil, &conflict{
			error: cni.TryAgainLater.Errorf("%s: %w", request.Store.Dir, err), over: overFiles, unrecorded: true, request: &request,
		}
	} else if unavailable, blocked := errors.AsType[*ipam.UnavailableError](err); blocked {
		return nil, a.leaseConflict(request, unavailable)
	}
	return ips, err
}

var errReplaced = errors.New("an earlier container of this ID may have left leases")

func (a *Attachment) leaseConflict(request ipam.Request, unavailable *ipam.UnavailableError) error {
	records, err := a.Ledger.Records()
	if err != nil {
		return err
	}
	c := &conflict{over: overLeases, unrecorded: true, request: &request}
	recorded := map[netip.Addr]*ledger.Record{}
	for _, record := range records {
		if leases := record.Leases(); leases != nil &&
			(leases.Dir == request.Store.Dir || slices.Contains(request.Siblings, leases.Dir)) {
			for _, address := range leases.Addresses {
				if unavailable.Blocks(address.Addr()) {
					recorded[address.Addr()], c.holders = record, append(c.holders, record.Tag())
				}
			}
		}
	}
	code := cni.NoAddress
	if unavailable.Full() {
		code = cni.TryAgainLater
	}
	c.error = code.Errorf("%w; %s", unavailable, describeHolders(request, unavailable, recorded))
	return c
}

func describeHolders(request ipam.Request, unavailable *ipam.UnavailableError, recorded map[netip.Addr]*ledger.Record) string {
	const shown = 8
	leases, _ := ipam.ListAll(request)
	leases = slices.DeleteFunc(leases, func(lease ipam.Lease) bool { return !unavailable.Blocks(lease.Addr) })
	var holders []string
	for _, lease := range leases[:min(shown, len(leases))] {
		holder := fmt.Sprintf("container %q, which has no record", lease.Owner().ContainerID)
		if record := recorded[lease.Addr]; record != nil {
			holder = record.String()
		}
		holders = append(holders, fmt.Sprintf("%s is held by %s", lease.Addr, holder))
	}
	if len(leases) == 0 {
		holders = append(holders, "a container that has no lease is using it")
	} else if more := len(leases) - shown; more > 0 {
		holders = append(holders, fmt.Sprintf("and %d more in %s", more, request.Store.Dir))
	}
	return strings.Join(append(holders, "stop a container or widen the range"), "; ")
}

// releaseLeases frees the leases of a step whose link is gone.
func (r *removal) releaseLeases(parts ledger.Parts) error {
	return r.stores().Release(*parts.Leases, ipam.OwnerOf(r.record.Key), func(lease ipam.Lease) bool {
		return r.mayBeSuccessors(lease, parts)
	})
}

// mayBeSuccessors reports whether a lease may belong to a later container, since another DEL may have freed the
// record's own already. A corrupt file may then be anybody's, and one that is newer than the record may be that of a
// later container with the same ID. In doubt the lease is left to the reaper.
func (r *removal) mayBeSuccessors(lease ipam.Lease, parts ledger.Parts) bool {
	reaping := r.reason != ""
	if lease.Owner() == ipam.OwnerOf(r.record.Key) && (!reaping || !r.isNewerThanRecord(lease)) {
		return false
	}
	if !reaping {
		r.Refresh() // A reaper's one look serves all that it reaps.
	}
	hasItNow := func(other *ledger.Record) bool {
		return other.Follows(r.record) && other.Has(lease.Addr) && other.Leases() != nil && other.Leases().Dir == parts.Leases.Dir
	}
	if _, err := r.Entries(); err != nil || slices.ContainsFunc(r.Records(), hasItNow) {
		return true
	}
	if parts.Veth == nil && parts.Sublink == nil {
		return false // Another plugin's link may have the address for a moment yet.
	}
	scan, err := r.Addresses()
	return err != nil || len(scan.Places(lease.Addr)) > 0
}

func (l *locked) isNewerThanRecord(lease ipam.Lease) bool {
	record, err := os.Stat(l.Ledger.RecordPath(l.record.Tag()))
	return err == nil && lease.Written.After(record.ModTime())
}

// Several networks can lease from a node's subnet at once, as during a switch from one plugin type to another. Each
// keeps its own store, which its GC and the reference plugins expect. They lease under one lock, and each passes over
// the addresses that the others hold.

// withSiblings adds the other networks' stores to a request that leases from the node's subnet.
func (e *Engine) withSiblings(request ipam.Request) ipam.Request {
	if node, _ := e.Ledger.Node(); node != nil && !request.NodeWide {
		request.NodeWide = slices.ContainsFunc(slices.Concat(request.Sets...), func(r ipam.Range) bool {
			return slices.ContainsFunc(node.Subnets, r.Subnet.Overlaps)
		})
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

func (r *repairer) repairLeases(record *ledger.Record, parts ledger.Parts) error {
	leases, owner := *parts.Leases, ipam.OwnerOf(record.Key)
	switch {
	case ipam.Check(leases, owner) == nil:
		return nil
	case reclaim.HasLink(record) || r.onInterface(record, leases.Addresses):
		return r.stores().Rewrite(leases, owner)
	default:
		// With no sign that the container uses the addresses, another plugin's DEL may have freed them.
		return r.stores().RewriteCorrupt(leases, owner)
	}
}

// onInterface reports whether the container's interface has all the addresses.
func (e *Engine) onInterface(record *ledger.Record, addresses []netip.Prefix) bool {
	ns, _ := e.Enter(record)
	if ns == nil {
		return false
	}
	defer ns.Close()
	return link.CheckInterface(ns, cni.Interface{Name: record.IfName}, "", false, addresses, nil) == nil
}
