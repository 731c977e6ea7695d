package doctor

import (
	"maps"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/ledger"
)

func (d *doctor) attachments() {
	cached := cachedResults() // A container that starts after this may be missing from the inventory.
	items, err := d.engine.Inventory(d.setup.Stores())
	d.failed("attachments", err)
	var records, living []*ledger.Record
	referenceIDs, gone := map[string]bool{}, map[string][]attach.Item{}
	dead := map[string][]attach.Item{}
	for _, item := range items {
		topic := "leftovers"
		if item.Record != nil || item.Kind == attach.AttachmentItem {
			topic = "attachments"
		}
		if item.Record != nil {
			records = append(records, item.Record)
		}
		switch item.State {
		case reclaim.Dead:
			if topic == "leftovers" {
				gone[item.ID] = append(gone[item.ID], item)
			} else {
				dead[item.ID] = append(dead[item.ID], item)
			}
		case reclaim.Broken:
			d.add(Problem, topic, "restart the container", "%s is broken: %s", item, item.Evidence)
		case reclaim.Unknown:
			level := Note
			if item.Kind == attach.AttachmentItem && item.Record == nil {
				level = Problem
			}
			d.add(level, topic, "if its container is gone, run: cleat gc --force "+item.ID,
				"%s cannot be proved alive or dead: %s", item, item.Evidence)
		case reclaim.Alive:
			switch {
			case item.Record != nil:
				living, d.living = append(living, item.Record), append(d.living, item)
			case item.Kind == attach.AttachmentItem:
				d.add(Problem, topic, "cleat repair; if the record stays lost, restart the container when it suits you",
					"%s is running, but its firewall rules cannot be checked, and may be missing: %s", item, item.Evidence)
			default:
				referenceIDs[item.ID], d.referenceItems = true, append(d.referenceItems, item)
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(dead)) {
		first, more := dead[id][0], ""
		if others := len(dead[id]) - 1; others > 0 {
			more = "; this container has " + count(others, "more dead attachment")
		}
		d.add(Problem, "attachments", "cleat gc", "%s is dead: %s%s", first, first.Evidence, more)
	}
	for _, id := range slices.Sorted(maps.Keys(gone)) {
		var kinds []string
		for _, item := range gone[id] {
			kinds = append(kinds, item.Kind)
		}
		slices.Sort(kinds)
		d.add(Problem, "leftovers", "cleat gc", "container %s is gone, but the reference plugins' entries for it are not (%s): %s",
			id, strings.Join(slices.Compact(kinds), ", "), gone[id][0].Evidence)
	}
	if len(referenceIDs) > 0 {
		d.add(OK, "leftovers", "",
			"the reference plugins' rules or leases serve %s, until DEL", count(len(referenceIDs), "living container"))
	}
	if err == nil {
		d.flushedReferenceRules(cached, items)
	}
	d.drift(items, records, living)
}

func (d *doctor) drift(items []attach.Item, records, living []*ledger.Record) {
	reports, strays, err := d.engine.Inspect(records)
	if d.failed("drift", err) {
		return
	}
	if mode := d.engine.Ledger.PolicyMode(); mode != nil && mode.Audit {
		d.add(Note, "policy", "once `cleat drops` shows nothing that you need, set networkPolicy.audit=false, or remove --policy-audit",
			"this node is in audit mode, so no policy drops anything")
	}
	before := len(d.findings)
	if fault := d.engine.PolicyDrift(); fault != "" && !d.engine.Ledger.Policed() {
		d.add(Problem, "drift", "", "%s", fault) // That message includes its own fix.
	} else if fault != "" {
		d.add(Problem, "drift", "start cleatd, or run `cleat repair`", "%s", fault)
	}
	for _, record := range living {
		for _, fault := range reports[record.Tag()].Drift {
			// The routing checks ask the kernel whether that rule does any harm.
			if strings.HasPrefix(fault, "the routing rule ") {
				d.lacksRoutingRule[record.Tag()] = true
				continue
			}
			d.drifted[record.Tag()] = true
			d.add(Problem, "drift", "cleat repair", "%s: %s", record, fault)
		}
	}
	for owner, entries := range strays {
		// An attachment with no readable record has its tag for an ID, and has been reported.
		if owner != "" && !slices.ContainsFunc(items, func(item attach.Item) bool { return item.ID == string(owner) }) {
			d.add(Problem, "drift", "run `cleat repair`, which keeps them only while their container's link exists",
				"the firewall has %s that no record accounts for, such as %s", count(len(entries), "rule"), entries[0].Text)
		}
	}
	if len(d.findings) == before {
		d.add(OK, "drift", "", "the host matches the ledger for %s", count(len(living), "living attachment"))
	}
}
