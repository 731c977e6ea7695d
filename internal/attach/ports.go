package attach

import (
	"errors"
	"fmt"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Driver picks the firewall driver for this step's rules.
func (a *Attachment) Driver(preference firewall.Preference) (_ ledger.Driver, err error) {
	a.choice, err = a.Firewall.Choose(preference)
	return a.choice.Driver, err
}

// rival is the holder of a port that the ADD wants.
type rival struct {
	// record is nil if it cannot be read.
	record   *ledger.Record
	standing firewall.Standing
	reason   string
}

func (a *Attachment) rival(tag ledger.Tag) rival {
	holder, err := a.Ledger.Load(tag)
	switch {
	case holder == nil:
		if evidence := a.deadWithoutRecord(tag); evidence != "" && (err == nil || isDamaged(err)) && !a.holdsBack(nil, evidence) {
			return rival{nil, firewall.Yields, evidence}
		}
		return rival{}
	case holder.Sandbox != nil && holder.Sandbox.Same(*a.arriving) && holder.ContainerID == a.record.ContainerID && a.dead(holder) == "":
		return rival{holder, firewall.Shares, ""}
	}
	if evidence := a.dead(holder); evidence != "" && !a.Ledger.ReportOnly() {
		return rival{holder, firewall.Yields, "it is dead: " + evidence}
	} else if holder.Pod.Same(a.record.Pod) && !holder.Created.After(a.record.Created) {
		return rival{holder, firewall.Yields, "it is an earlier sandbox of the same pod"}
	}
	return rival{record: holder}
}

func (a *Attachment) describe(tag ledger.Tag, holder rival) string {
	if holder.record == nil {
		return "the attachment whose record " + a.Ledger.RecordPath(tag) + " cannot be read"
	}
	if a.Ledger.ReportOnly() && a.dead(holder.record) != "" {
		return holder.record.String() + ", which is dead and waits for `cleat gc`"
	}
	return holder.record.String()
}

// ensureFirewall takes a port from nobody until linked says that the container can use it.
func (a *Attachment) ensureFirewall(part ledger.Firewall, linked func() error) error {
	if part.Ports != nil {
		if err := a.clearIncumbents(part.Ports, linked); err != nil {
			return err
		}
	}
	for progress := true; ; {
		rivals := map[ledger.Tag]rival{}
		won, err := a.Firewall.Ensure(a.record, part, func(tag ledger.Tag) firewall.Standing {
			if _, known := rivals[tag]; !known && linked() == nil {
				rivals[tag] = a.rival(tag)
			}
			return rivals[tag].standing
		})
		taken, contested := errors.AsType[*firewall.TakenError](err)
		if !contested {
			for tag, ports := range byHolder(won) {
				a.Report(ledger.TookOver, a.record, fmt.Sprintf("took %v from %s, since %s", ports, a.describe(tag, rivals[tag]), rivals[tag].reason))
				a.sweep([]ledger.Tag{tag})
			}
			return err
		}
		if err := linked(); err != nil {
			return err
		}
		if first := taken.Contests[0]; !progress {
			return cni.PortTaken.Errorf("host port %s is held by %s; stop that container, or publish another port",
				first.Mapping, a.describe(first.Holder, rivals[first.Holder]))
		}
		var holders []ledger.Tag
		for tag := range byHolder(taken.Contests) {
			holders = append(holders, tag)
		}
		progress = a.clear(holders)
	}
}

func byHolder(contests []firewall.Contest) map[ledger.Tag][]ledger.Mapping {
	ports := map[ledger.Tag][]ledger.Mapping{}
	for _, contest := range contests {
		ports[contest.Holder] = append(ports[contest.Holder], contest.Mapping)
	}
	return ports
}
