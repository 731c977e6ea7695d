package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/containernetworking/cni/pkg/invoke"
	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// recordedMembers returns the pod's networks, each with its result as it is now. It returns none if the attachment is
// not the parent of a group.
func (g *group) recordedMembers() (members []ledger.Member, _ error) {
	record, _ := g.engine.Current(g.key)
	if record == nil || record.Group() == nil || record.Group().Call.Type != g.plugin {
		return nil, nil
	}
	recorded := record.Group()
	exits, err := multinet.DefaultRoutes(recorded.Members)
	for i, result := range multinet.Results(recorded.Members, exits) {
		member := recorded.Members[i]
		if recorded.Unsettled && i > 0 {
			// Networks are coming or going, and the default route may be on its way between them.
			members[0].Result.Routes = nil
			break
		} else if member.Result == nil {
			return nil, fmt.Errorf("the ADD of %s has not finished", member.Key)
		}
		member.Result = &result
		members = append(members, member)
	}
	return members, err
}

func (g *group) checkMembers(members []ledger.Member) error {
	ns, err := kernel.OpenNamespace(g.netns)
	if err != nil {
		return cni.InvalidNetns.Errorf("CNI_NETNS: %w", err)
	}
	defer ns.Close()
	for _, member := range members {
		if member.Result == nil {
			lost := fmt.Errorf("the result of network %s is lost", cmp.Or(member.Name, member.Network))
			err = errors.Join(err, g.unlessIntact(ns, member.IfName, nil, lost))
			continue
		}
		err = errors.Join(err, g.replay(member, member.Result, g.netns, func(ctx context.Context, list *conflist.List, a conflist.Attachment, prev spec.Result) error {
			// Each plugin runs alone, so that a third party's drift keeps none of Cleat's from its repairs.
			for i, plugin := range list.Plugins {
				one := *list
				one.Plugins = list.Plugins[i : i+1]
				err := g.runner().Check(ctx, &one, a, prev)
				if path, _ := invoke.FindInPath(plugin.Type, g.binDirs); err != nil && !delegate.IsCleat(path) {
					err = g.unlessIntact(ns, member.IfName, member.Result, err)
				}
				if err != nil {
					return err
				}
			}
			return nil
		}))
	}
	return err
}
