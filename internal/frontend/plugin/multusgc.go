package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// gc removes the pods that the runtime's list omits, and tells each network which of its attachments remain.
func (m *multus) gc(g *group) error {
	keep, err := g.keepList()
	if err != nil {
		return err
	}
	lists := g.listsInUse()
	networks, _ := g.resolver().Standard("")
	for _, network := range networks {
		lists[string(cni.JSON(network.List))] = network.List
	}
	if err = g.engine.GC(g.key.Network, keep, attach.Source{}); keep == nil {
		return err
	}
	err = errors.Join(err, m.gcCached(g, keep))
	// No delegate may remove what gcCached has kept.
	remaining := m.cache().Attachments()
	for _, owner := range keep.Owners {
		for _, member := range m.cache().Members(owner.ContainerID, owner.IfName) {
			remaining = append(remaining, member.Key)
		}
		// Of a pod that nothing here knows, the default network's attachment is all that can be named.
		if len(networks) > 0 {
			remaining = append(remaining, ledger.Key{
				Network: networks[0].List.Name, ContainerID: owner.ContainerID, IfName: owner.IfName,
			})
		}
	}
	return errors.Join(err, g.forwardGC(lists, remaining, keep))
}

// listsInUse returns the configuration lists that this network's pods have as members. They are keyed by their text,
// since two definitions may have one name.
func (g *group) listsInUse() map[string]*conflist.List {
	lists := map[string]*conflist.List{}
	entries, _ := g.engine.Ledger.All()
	for _, entry := range entries {
		if entry.Record == nil || entry.Record.Network != g.key.Network || entry.Record.Group() == nil {
			continue
		}
		for _, member := range entry.Record.Group().Members {
			if list, err := conflist.Parse(member.List); err == nil && member.Network != g.key.Network {
				lists[string(cni.JSON(list))] = list
			}
		}
	}
	return lists
}

// forwardGC adds to remaining every attachment that still has a record, since a network may serve others than these pods.
func (g *group) forwardGC(lists map[string]*conflist.List, remaining []ledger.Key, keep *attach.KeepList) error {
	entries, err := g.engine.Ledger.All()
	if err != nil || len(lists) == 0 {
		return err
	}
	containers := keep.Containers
	for _, owner := range keep.Owners {
		containers = append(containers, owner.ContainerID)
	}
	for _, entry := range entries {
		if entry.Record == nil {
			return fmt.Errorf("no delegate gets GC while a record cannot be read: %w", entry.Err)
		}
		remaining = append(remaining, entry.Record.Key)
		for _, member := range cmp.Or(entry.Record.Group(), new(ledger.Group)).Members {
			remaining = append(remaining, member.Key)
		}
	}
	valid := map[string][]spec.GCAttachment{}
	for _, key := range remaining {
		if attachment := spec.GCAttachment(ipam.OwnerOf(key)); !slices.Contains(valid[key.Network], attachment) {
			valid[key.Network] = append(valid[key.Network], attachment)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), memberTimeout)
	defer cancel()
	for _, list := range lists {
		if !list.IsMultus() {
			err = errors.Join(err, g.runner().GC(ctx, list, valid[list.Name], containers...))
		}
	}
	return err
}
