package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// conflict is the failure of an ADD that may succeed once the dead are out of its way.
type conflict struct {
	error
	over subject
	// holders are the recorded attachments that are in the way, and unrecorded says that there may be others with no
	// record.
	holders    []ledger.Tag
	unrecorded bool
	// request is set if the ADD asked for host-local's addresses, and ports if it asked for host ports.
	request *ipam.Request
	ports   *ledger.Ports
	// freed says that some attachment has gone since the source was asked.
	freed bool
}

func (c *conflict) Unwrap() error { return c.error }

// repeats reports whether the conflict has no other cause than an earlier one, which may be nil.
func (c *conflict) repeats(earlier *conflict) bool {
	if earlier == nil || c.over != earlier.over {
		return false
	}
	known := slices.Sorted(slices.Values(earlier.holders))
	return !slices.ContainsFunc(c.holders, func(tag ledger.Tag) bool { _, found := slices.BinarySearch(known, tag); return !found })
}

// subject is what a conflict is about.
type subject int

const (
	// overFiles means that claims or leases need an import before they can be trusted.
	overFiles subject = iota + 1
	overLeases
	overPorts
	// overSource means that a third party or the cluster's pools refused. They do not name their holders, and are slow to
	// ask.
	overSource
)

// tries bounds an ADD. Its pauses add up to about a second.
const tries = 10

// retry is the one loop that repeats an ADD. When attempt returns, it has undone its work and dropped its locks.
func (e *Engine) retry(a *retries, attempt func() error) error {
	var unresolved *conflict
	for try := 1; ; try++ {
		err := attempt()
		c, found := errors.AsType[*conflict](err)
		if !found || c.repeats(unresolved) || try == tries {
			return err
		}
		a.count++
		changed, lockErr := e.resolve(a, c)
		switch {
		case lockErr != nil:
			return fmt.Errorf("%w; %w", lockErr, err)
		case changed:
			unresolved = nil
			time.Sleep(time.Millisecond<<try - 2*time.Millisecond)
		case c.over == overSource:
			return err
		default:
			unresolved = c // One more try is due, since another reaper may have been quicker.
		}
	}
}

// retries is what one try of an ADD leaves to the next.
type retries struct {
	key   ledger.Key
	count int
	// previous are the addresses that the sandbox had from an earlier ADD or try.
	previous []netip.Addr
	// imported has the addresses that an import has found in use, by their store.
	imported map[string]map[netip.Addr]ipam.Owner
}

// supersedes returns the reason to free a lease that an earlier ADD of the same attachment has left, and otherwise "".
func (a *retries) supersedes(lease ipam.Lease) string {
	if lease.Key(filepath.Base(lease.Dir)) != a.key {
		return ""
	}
	return "its container's ID has been added again"
}

// resolve removes the dead that are in a conflict's way, and reports whether it has changed anything. It fails only if
// it cannot have the host's lock.
func (e *Engine) resolve(a *retries, c *conflict) (bool, error) {
	if e.reapHolders(c.holders, 0) || c.freed {
		return true, nil
	}
	if c.unrecorded {
		options, unverified := importOptions{reaps: c.concerns(a.key.Network)}, errors.Is(c, ledger.ErrUnverified)
		options.done = func() bool { return unverified && e.Ledger.ClaimsStamp().Verified() }
		if options.Request = c.request; c.request != nil {
			options.Stores = map[string]ledger.Store{a.key.Network: c.request.Store}
			if !c.request.Store.Visible() { // Elsewhere the host itself shows whether an earlier ADD's lease is in use.
				options.Omitted = a.supersedes
			}
			options.done = func() bool { return unverified && e.stores().Verified(*c.request) }
		}
		changed, err := e.importHost(options)
		if errors.Is(err, filelock.ErrTimeout) {
			return false, err
		} else if err != nil {
			e.Report(ledger.Warned, &ledger.Record{Key: a.key}, "could not look for all that the dead have left: "+err.Error())
		}
		if c.request != nil {
			a.imported[c.request.Store.Dir] = c.request.Imported
		}
		if changed || unverified && (err == nil || e.Firewall.Imported) {
			return true, nil
		}
	}
	return e.reapHolders(c.holders, endTime), nil
}

// concerns returns a function that selects the reference plugins' containers which may be in the way.
func (c *conflict) concerns(network string) func(*reclaim.Attachment) bool {
	return func(a *reclaim.Attachment) bool {
		if c.request != nil {
			return a.Network == network || slices.ContainsFunc(a.Addresses(), c.request.Contains)
		}
		return c.ports != nil && slices.ContainsFunc(a.Leftovers, func(leftover migrate.Leftover) bool {
			_, clashes := c.ports.Clash(leftover.Ports)
			return clashes
		})
	}
}

// sourceConflict is called before asking a source of addresses that does not name their holders. The function that it
// returns turns that source's refusal into a conflict with all the network's attachments.
func (a *Attachment) sourceConflict() func(refusal error) error {
	before, _ := a.Ledger.Tags()
	return func(refusal error) error {
		now, _ := a.Ledger.Tags()
		// A record that has gone counts only at the first try, since on a busy node some record is always going.
		freed := a.count == 0 && slices.ContainsFunc(before, func(tag ledger.Tag) bool {
			_, found := slices.BinarySearch(now, tag)
			return !found
		})
		return &conflict{error: refusal, over: overSource, holders: a.sameNetwork(), freed: freed}
	}
}

// sameNetwork lists the network's other attachments.
func (a *Attachment) sameNetwork() (tags []ledger.Tag) {
	a.Refresh()
	for _, record := range a.Records() {
		if record.Network == a.record.Network && record.Tag() != a.Tag() {
			tags = append(tags, record.Tag())
		}
	}
	return tags
}
