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
func (g *group) replug() (err error) {
	defer func() { g.postFailure(err) }()
	record, err := g.engine.Ledger.Load(g.key.Tag())
	if record == nil || record.Group() == nil {
		return err
	} else if err := g.findPod(); err != nil || !g.connected {
		return err
	}
	selections, err := g.resolver().Selections(g.found)
	if err != nil {
		return err
	}
	exits, _ := multinet.DefaultRoutes(record.Group().Members)
	kept, leaving, missing := compare(record.Group().Members, selections)
	sandbox := g.sandbox(slices.Clone(kept), selections)
	if err := g.addSelections(sandbox, missing); err != nil {
		return err
	}
	if err := g.engine.UpdateGroup(g.key, func(group *ledger.Group) { group.Unsettled = true }); err != nil {
		return err
	}
	// The default route moves before its link goes, so that no failure below leaves the pod without one.
	_, routeErr := g.route(kept, exits)
	for _, member := range leaving {
		if err := g.engine.RemoveMember(g.key, member); err != nil {
			return err
		}
		g.post(agentapi.Event{Reason: "RemovedInterface", Message: "Remove " + member.IfName + " of " + member.Name})
	}
	members, err := g.extend(kept, sandbox.Members[len(kept):])
	_, concludeErr := g.finish(members)
	if err := errors.Join(err, cmp.Or(routeErr, concludeErr)); err != nil {
		return err
	}
	return g.engine.UpdateGroup(g.key, func(group *ledger.Group) {
		group.Annotation, group.Unsettled = g.found.Annotations[multinet.NetworksAnnotation], false
	})
}

// compare matches members with the annotation's entries by content, since their order can change. The first member
// never leaves.
func compare(members []ledger.Member, selections []multinet.Selection) (kept, leaving []ledger.Member, missing []multinet.Selection) {
	missing = slices.Clone(selections)
	for i, member := range members {
		at := slices.IndexFunc(missing, func(selection multinet.Selection) bool {
			return bytes.Equal(cni.JSON(selection), member.Selection)
		})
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
func (g *group) extend(members, more []ledger.Member) ([]ledger.Member, error) {
	for _, member := range more {
		grown := append(slices.Clip(members), member)
		if err := g.engine.UpdateGroup(g.key, func(group *ledger.Group) { group.Members = grown }); err != nil {
			return members, err
		}
		var exits []multinet.DefaultRoute
		err := g.engine.AdmitMembers(g.key)
		if err == nil {
			err = g.attach(grown, len(members))
		}
		if err == nil {
			exits, err = g.route(grown, nil)
		}
		if err != nil {
			// It may have taken one family's default route before it failed at the other's.
			_, routeErr := g.route(members, exits)
			err = errors.Join(err, routeErr)
			if undoErr := g.engine.RemoveMember(g.key, member); undoErr != nil {
				return grown, errors.Join(err, undoErr)
			}
			return members, err
		}
		g.postAdded(grown[len(members):])
		members = grown
	}
	return members, nil
}
