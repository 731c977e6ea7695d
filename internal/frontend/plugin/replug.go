package plugin

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// replug brings a running pod's networks in line with its annotation. The networks that stay are not touched.
func (f *group) replug() (err error) {
	defer func() { f.postFailure(err) }()
	record, err := f.engine.Ledger.Load(f.key.Tag())
	if record == nil || record.Group() == nil {
		return err
	} else if err := f.findPod(); err != nil || !f.connected {
		return err
	}
	selections, err := f.resolver().Selections(f.found)
	if err != nil {
		return err
	}
	exits, _ := multinet.Exits(record.Group().Members)
	kept, leaving, missing := compare(record.Group().Members, selections)
	sandbox := f.sandbox(slices.Clone(kept), selections)
	if err := f.addSelections(sandbox, missing); err != nil {
		return err
	}
	if err := f.engine.UpdateGroup(f.key, func(family *ledger.Group) { family.Unsettled = true }); err != nil {
		return err
	}
	// The default route moves before its link goes, so that no failure below leaves the pod without one.
	_, routeErr := f.route(kept, exits)
	for _, member := range leaving {
		if err := f.engine.RemoveMember(f.key, member); err != nil {
			return err
		}
		f.post(agentapi.Event{Reason: "RemovedInterface", Message: "Remove " + member.IfName + " of " + member.Name})
	}
	members, err := f.extend(kept, sandbox.Members[len(kept):])
	_, concludeErr := f.finish(members)
	if err := errors.Join(err, cmp.Or(routeErr, concludeErr)); err != nil {
		return err
	}
	return f.engine.UpdateGroup(f.key, func(family *ledger.Group) {
		family.Annotation, family.Unsettled = f.found.Annotations[multinet.NetworksAnnotation], false
	})
}

// compare matches members with wishes by what they ask, since places change. The first member never leaves.
func compare(members []ledger.Member, selections []multinet.Selection) (kept, leaving []ledger.Member, missing []multinet.Selection) {
	missing = slices.Clone(selections)
	for i, member := range members {
		at := slices.IndexFunc(missing, func(selection multinet.Selection) bool { return bytes.Equal(cni.JSON(selection), member.Selection) })
		switch {
		case i == 0 || member.Selection == nil:
			kept = append(kept, member)
		case at < 0 || member.Result == nil:
			leaving = append(leaving, member)
		default:
			kept, missing = append(kept, member), slices.Delete(missing, at, at+1)
		}
	}
	return kept, leaving, missing
}

// extend attaches more members, up to the first that fails, which it removes again.
func (f *group) extend(members, more []ledger.Member) ([]ledger.Member, error) {
	for _, member := range more {
		grown := append(slices.Clip(members), member)
		if err := f.engine.UpdateGroup(f.key, func(family *ledger.Group) { family.Members = grown }); err != nil {
			return members, err
		}
		var exits []multinet.Exit
		err := f.attach(grown, len(members))
		if err == nil {
			exits, err = f.route(grown, nil)
		}
		if err != nil {
			// It may have taken one family's default route before it failed at the other's.
			_, routeErr := f.route(members, exits)
			err = errors.Join(err, routeErr)
			if undoErr := f.engine.RemoveMember(f.key, member); undoErr != nil {
				return grown, errors.Join(err, undoErr)
			}
			return members, err
		}
		f.postAdded(grown[len(members):])
		members = grown
	}
	return members, nil
}
