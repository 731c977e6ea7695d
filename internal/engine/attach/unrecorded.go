package attach

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

var errNoRecord = errors.New("its record is missing")

// unrecorded is what an import has found of some attachments, apart from their records. Any number of them are removed
// in one write to each part of the firewall.
type unrecorded []*reclaim.Attachment

// removeUnrecorded removes what no record names.
func (e *Engine) removeUnrecorded(found ...*reclaim.Attachment) error {
	return (&removal{locked: &locked{Engine: e, record: new(ledger.Record)}, unrecorded: found}).run()
}

// removeStage does for these attachments what the table of kinds does for a record's parts.
func (u unrecorded) removeStage(e *Engine, now stage) error {
	switch {
	case len(u) == 0:
	case now == hostLinks:
		return u.removeLinks()
	case now == settings: // These rules wait for the links, since a missing link is what shows a shared rule to be unused.
		return u.removeRules(e)
	case now == addresses:
		return u.releaseLeases(e)
	}
	return nil
}

func (u unrecorded) removeLinks() (err error) {
	for _, a := range u {
		for _, tagged := range a.Links {
			err = errors.Join(err, link.Delete(tagged.HostLink))
		}
	}
	return err
}

func (u unrecorded) removeRules(e *Engine) (err error) {
	defer e.Firewall.FlushFlows()
	tagged, hasRules := map[ledger.Tag]*firewall.Tagged{}, false
	var leftovers []migrate.Leftover
	for _, a := range u {
		leftovers = append(leftovers, a.Leftovers...)
		if a.Tagged != nil && a.Tag != "" {
			tagged[a.Tag], hasRules = a.Tagged, hasRules || len(a.Tagged.Ruled) > 0
		}
	}
	if len(tagged) > 0 {
		err = errors.Join(link.UnsteerTags(slices.Collect(maps.Keys(tagged))), e.removeStaleSpoofChecks())
		if hasRules || e.Ledger.UsedFirewall() {
			err = errors.Join(err, e.Firewall.Purge(tagged))
		}
	}
	return errors.Join(err, migrate.Remove(e.Firewall, leftovers))
}

// releaseLeases also deletes a corrupt record, which is the last sign that the attachment has things to remove.
func (u unrecorded) releaseLeases(e *Engine) (err error) {
	for _, a := range u {
		for _, lease := range a.Leases {
			err = errors.Join(err, e.stores().Evict(lease))
		}
		if a.Tagged != nil && a.Tag != "" {
			err = errors.Join(err, e.Ledger.Delete(a.Tag))
		}
	}
	return err
}

// removeByTag removes an attachment whose record is corrupt or lost. Its leases stay, since they do not bear its tag.
func (e *Engine) removeByTag(tag ledger.Tag) error {
	found, err := e.ImportTag(e.Firewall, tag)
	if err != nil || !found.Unrecorded() {
		return cmp.Or(err, e.Ledger.Delete(tag)) // A killed ADD may have left a draft.
	}
	return e.removeUnrecorded(found)
}

// leftBy has what each chained reference plugin makes on the host.
var leftBy = map[string][]migrate.Kind{
	"portmap": {migrate.Ports}, "bandwidth": {migrate.IFB}, "firewall": {migrate.Forwarding}, "tuning": {migrate.Backup},
}

// Adopted reports whether the reference plugin of the caller's name has made something for the attachment.
func (e *Engine) Adopted(key ledger.Key, hints Hints) bool {
	found, _ := migrate.Find(e.Firewall, migrate.Query{Kinds: leftBy[e.plugin], Key: &key, Addresses: hints.addresses(key.IfName)})
	return len(found) > 0
}
