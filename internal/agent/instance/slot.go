package instance

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The native plugin attaches to the overlay with the highest precedence. An overlay has the first of these that applies, or else 0.
const (
	AnswersPlugins = 3 - iota
	WritesConflist
	HasDefaultFile
)

// Find returns the ledger's record of an overlay that has the same subnet file, or else the same store.
func Find(book *ledger.Ledger, overlay ledger.Overlay) (ledger.Overlay, bool) {
	all := book.Overlays()
	i := slices.IndexFunc(all, func(one ledger.Overlay) bool { return one.SubnetFile == overlay.SubnetFile })
	if i < 0 {
		i = slices.IndexFunc(all, func(one ledger.Overlay) bool { return one.Store == overlay.Store })
	}
	if i < 0 {
		return ledger.Overlay{}, false
	}
	return all[i], true
}

// TakeSlot finds an overlay's slot, and takes the locks that make this agent its only one. It fails if another agent runs
// the same overlay. It writes no record, since an agent whose configuration turns out to be bad must change nothing.
func (l *Locks) TakeSlot(overlay ledger.Overlay, onKubernetes bool) (slot ledger.Slot, _ error) {
	if err := l.Hold(ledger.NamedAgent(overlay.SubnetFile), ledger.NamedAgent(overlay.Store)); err != nil {
		return slot, err
	}
	err := fmt.Errorf("this host has %d overlays already, which is the limit; remove one with --uninstall and its --subnet-file", ledger.Slots)
	for _, slot = range candidates(l.ledger, overlay) {
		if err = l.Hold(ledger.OverlayAgent(slot)); !errors.Is(err, ErrAnotherAgent) {
			break
		}
	}
	if err == nil && onKubernetes {
		err = l.Hold(ledger.KubernetesAgent(slot))
	}
	return slot, err
}

// candidates returns the slots that an overlay may take, the best first.
func candidates(book *ledger.Ledger, overlay ledger.Overlay) (slots []ledger.Slot) {
	if known, found := Find(book, overlay); found {
		return []ledger.Slot{known.Slot}
	}
	installed := book.InstalledOverlays()
	env, _ := subnetenv.Read(overlay.SubnetFile)
	for slot := range ledger.Slots {
		node, _ := book.LocalNode(slot)
		switch recorded := slices.ContainsFunc(installed, func(one ledger.Overlay) bool { return one.Slot == slot }); {
		case !recorded && node == nil:
			slots = append(slots, slot)
		case !recorded && (slices.Equal(node.Subnets, env.Subnets) || slot == 0 && overlay.SubnetFile == subnetenv.DefaultPath):
			slots = slices.Insert(slots, 0, slot) // It is this overlay's, but the record is lost, or the first release wrote none.
		case recorded && node == nil && len(installed) == 1:
			slots = slices.Insert(slots, 0, slot) // The host's only agent has been given other flags since the last boot.
		}
	}
	return slots
}

// Record lets the next agent find an overlay's slot. A failure is only logged: a read-only disk must not cost the node its network.
func Record(book *ledger.Ledger, overlay ledger.Overlay) {
	host, err := kernel.OwnIdentity()
	if overlay.Joined = ledger.NewEpoch(host); err == nil {
		overlay.Joined.ID = "" // Only the boot matters, and a random ID would have the file rewritten every time.
		err = book.SetOverlay(overlay)
	}
	if err != nil {
		slog.Debug("could not record the overlay", "error", err)
	}
}

// OtherSlots returns the slots of the host's other overlays: those that have a saved node or a running agent.
func OtherSlots(book *ledger.Ledger, own ledger.Slot) (slots []ledger.Slot) {
	for slot := range ledger.Slots {
		if node, _ := book.LocalNode(slot); slot != own && (node != nil || book.AgentHolds(ledger.OverlayAgent(slot))) {
			slots = append(slots, slot)
		}
	}
	return slots
}

// RefuseOverlap fails if another overlay of the host has any of these ranges, since this one would take its routes.
func RefuseOverlap(book *ledger.Ledger, own ledger.Slot, ranges []netip.Prefix) error {
	for _, slot := range OtherSlots(book, own) {
		node, _ := book.LocalNode(slot)
		if node == nil {
			continue
		}
		for _, theirs := range node.Networks {
			if slices.ContainsFunc(ranges, theirs.Overlaps) {
				return fmt.Errorf("another overlay of this host has %s; give each a network of its own, "+
					"or remove that one with --uninstall and its --subnet-file", theirs)
			}
		}
	}
	return nil
}

// ClusterCache returns the name under which the ledger caches the cluster of the overlay in a slot.
func ClusterCache(slot ledger.Slot) string { return slot.Mark("cluster", "-") }
