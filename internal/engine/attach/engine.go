// Package attach adds, deletes, checks, repairs and reaps attachments. It is the only writer of records.
//
// Each verb has a file of its name. What a verb does to one kind of part is in that kind's file, part_NAME.go, and
// parts.go has the table of kinds. Whatever is removed from the host passes through removal.run, in remove.go.
package attach

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Engine serves one call of a plugin, one command or one round of the agent. It is not safe for concurrent use.
type Engine struct {
	*reclaim.Observer
	Firewall *firewall.Firewall
	// Observe, if set, is told of each event in place of stderr. It returns false to keep a repeat out of the event log.
	Observe func(ledger.Event) (news bool)
	// RetryAfter is how long sweeps leave an attachment alone once its third party or the cluster has failed to remove it.
	RetryAfter time.Duration

	// plugin names the caller, in steps and in events.
	plugin string
	// shared is the host's lock while the call holds it, and otherwise nil.
	shared *filelock.Lock
	// sweepTime is how long sweeps have taken so far.
	sweepTime time.Duration
	// foundDead are the dead attachments that the firewall came across, and whose rules it has dropped.
	foundDead []ledger.Tag
	// needImport says that the call has come across files that may not match the kernel.
	needImport bool
	// restored describes the repairs to what all attachments share.
	restored []string
}

// New returns an engine for the caller's network namespace. It changes nothing on the host.
func New(book *ledger.Ledger, plugin string) (*Engine, error) {
	observer, err := reclaim.NewObserver(book)
	if err != nil {
		return nil, err
	}
	e := &Engine{Observer: observer, RetryAfter: 10 * time.Minute, plugin: plugin}
	e.Firewall = &firewall.Firewall{Ledger: book, Owners: owners{e}}
	return e, nil
}

func (e *Engine) stores() ipam.Stores { return ipam.Stores{Ledger: e.Ledger} }

func (e *Engine) scanAddresses() (*link.AddressScan, error) {
	e.Refresh()
	return e.Addresses()
}

// Namespace opens a record's namespace for a caller that changes nothing there. It returns nil if the path leads elsewhere.
func (e *Engine) Namespace(record *ledger.Record) *kernel.Namespace {
	ns, _ := e.Enter(record)
	return ns
}

// Close releases the engine's sockets.
func (e *Engine) Close() { e.Firewall.Close() }

// Role is a plugin's place in a chain.
type Role int

const (
	// Link makes the interface, and its DEL removes the whole attachment.
	Link Role = iota
	// IPAM gives addresses. A third party may have called it, while a call of Cleat's above that holds the attachment.
	IPAM
	// Meta adds to an interface that another plugin has made.
	Meta
)

func (r Role) access(tag ledger.Tag) ledger.Access {
	if r == IPAM || delegate.Within(tag) {
		return ledger.Nested
	}
	return ledger.Wait
}

// ownsAll reports whether the whole attachment rests on the plugin. That is so for the one that makes the link, unless
// another plugin has called it.
func (r Role) ownsAll(tag ledger.Tag) bool { return r == Link && !delegate.Within(tag) }

// beginEpoch reports whether this call is the epoch's first, and so must judge every record.
func (e *Engine) beginEpoch() (first bool, err error) {
	epoch, first, err := e.Ledger.BeginEpoch(e.Host)
	if err == nil {
		e.Epoch = epoch
	}
	return first, err
}

// Report logs an event about a record, which may be nil. Warnings go to stderr too.
func (e *Engine) Report(kind ledger.EventKind, about *ledger.Record, detail string) {
	if about == nil && kind == ledger.Restored {
		e.restored = append(e.restored, detail)
	}
	about = cmp.Or(about, new(ledger.Record))
	if event := (ledger.Event{Kind: kind, Plugin: e.plugin, Key: about.Key, Pod: about.Pod, Detail: detail}); e.Observe == nil ||
		e.Observe(event) {
		e.Ledger.Log(event)
	}
	if kind == ledger.Warned && e.Observe == nil {
		fmt.Fprintf(os.Stderr, "cleat: warning: %q\n", detail)
	}
}

// owners tells the firewall about the attachments whose rules it comes across.
type owners struct{ *Engine }

func (o owners) Presence(record *ledger.Record) firewall.Presence {
	if !o.Sees(record) {
		return firewall.Elsewhere
	}
	dead, state := o.Death(record, "") != "", o.LinkState(record)
	switch leases := record.Leases(); {
	case !dead && state == reclaim.LinkPresent:
		return firewall.Here
	case !dead && state != reclaim.LinkGone:
		return firewall.InDoubt
	case o.Ledger.ReportOnly() && (leases == nil || !ipam.NamesAnother(*leases, ipam.OwnerOf(record.Key))):
		return firewall.InDoubt // Even so, no port may lead to the next holder of an address.
	case dead:
		o.foundDead = append(o.foundDead, record.Tag())
	}
	return firewall.Gone
}

func (o owners) NeedImport() { o.needImport = true }

func (o owners) ReferencePublishesOn(name string) bool {
	wall := &firewall.Firewall{Ledger: o.Ledger} // The engine's own is in the middle of a change.
	defer wall.Close()
	leftovers, _ := migrate.Find(wall, migrate.Query{Kinds: []migrate.Kind{migrate.Ports}})
	var routes link.RouteCache
	return slices.ContainsFunc(leftovers, func(leftover migrate.Leftover) bool {
		if leftover.Ports == nil || !leftover.Addresses[0].Is4() {
			return false
		}
		toward := routes.Toward(leftover.Addresses[0])
		return toward != nil && toward.Attrs().Name == name
	})
}
