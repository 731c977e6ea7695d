package ledger

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Slot is the number of one of a host's overlays. It marks the overlay's files, rules, routes and devices.
type Slot int

// Slots is how many overlays a host can have.
const Slots Slot = 8

// Mark adds the overlay's number to a name. The first overlay's names have no number.
func (s Slot) Mark(name, separator string) string {
	if s == 0 {
		return name
	}
	return name + separator + strconv.Itoa(int(s))
}

// Overlay is what tells one of a host's overlays from the others. It outlasts a reboot, so that their agents can start
// in any order.
type Overlay struct {
	Slot Slot `json:"slot"`
	// Store says where its shared state is. An agent with this store, or with this file, is the overlay's.
	Store      string `json:"store"`
	SubnetFile string `json:"subnetFile"`
	// Precedence decides which overlay the type cleat attaches to. Of equals, it is the first.
	Precedence int `json:"precedence,omitempty"`
	// Joined is when its rules were last in force.
	Joined Epoch `json:"joined"`
	// Removed says that it was uninstalled while another stayed.
	Removed bool `json:"removed,omitempty"`
}

const overlaysDir = "overlays"

// Overlays returns the overlays that the host has had, in the order of their slots.
func (l *Ledger) Overlays() (all []Overlay) {
	names, _ := list(l.path(overlaysDir)) // Their agents write again what is lost.
	for _, name := range names {
		var one Overlay
		if data, err := os.ReadFile(l.path(overlaysDir, name)); err == nil &&
			json.Unmarshal(data, &one) == nil && name == overlayFile(one.Slot) {
			all = append(all, one)
		}
	}
	slices.SortFunc(all, func(a, b Overlay) int { return int(a.Slot - b.Slot) })
	return all
}

func overlayFile(slot Slot) string { return strconv.Itoa(int(slot)) + ".json" }

// InstalledOverlays is Overlays without those that were uninstalled.
func (l *Ledger) InstalledOverlays() []Overlay {
	return slices.DeleteFunc(l.Overlays(), func(one Overlay) bool { return one.Removed })
}

// SetOverlay records an overlay. The caller holds the lock of that overlay's agent.
func (l *Ledger) SetOverlay(one Overlay) error {
	path, data := l.path(overlaysDir, overlayFile(one.Slot)), cni.JSON(one)
	if one.Removed {
		if err := remove(l.backendsPath(one.Slot)); err != nil {
			return err
		}
	}
	if known, _ := os.ReadFile(path); bytes.Equal(known, data) {
		return nil
	}
	return writeWhole(path, data)
}

// writeWhole replaces a file atomically.
func writeWhole(path string, data []byte) error {
	if err := replaceFile(path, data, atomicfile.Options{Temp: path + draftSuffix}); err != nil {
		return cni.IOFailure.Errorf("write %s: %w", path, err)
	}
	return nil
}

// PrimarySlot returns the slot of the overlay that the plugin type cleat attaches to.
func (l *Ledger) PrimarySlot() Slot {
	all := l.InstalledOverlays()
	if len(all) == 0 {
		return 0
	}
	return slices.MaxFunc(all, func(a, b Overlay) int { return a.Precedence - b.Precedence }).Slot
}

// LacksNode reports whether an overlay has had rules in force since the host booted, and the Node that describes them is lost.
func (l *Ledger) LacksNode() bool {
	host, err := kernel.OwnIdentity()
	return err == nil && slices.ContainsFunc(l.InstalledOverlays(), func(one Overlay) bool {
		node, _ := l.LocalNode(one.Slot)
		return node == nil && one.Joined.Host.Matches(host) && !NewEpoch(host).RebootedSince(one.Joined)
	})
}
