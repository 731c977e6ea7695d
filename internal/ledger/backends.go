package ledger

import (
	"bytes"
	"encoding/json"
	"os"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/cni"
)

// Backends are the back ends that one of the host's overlays runs. The record outlasts a reboot, since the configuration names
// only the newest. It is also the only authority on them: others may be able to write what the node has published.
type Backends struct {
	// SubnetFile tells the overlay from one that has had its slot before.
	SubnetFile string `json:"subnetFile"`
	// Running has the oldest first.
	Running []Backend `json:"running"`
	// PodMTUs are those that running pods may have from before a change of back end.
	PodMTUs []int `json:"podMTUs,omitempty"`
}

// Backend is the object Backend of an overlay's configuration. Its settings may hold a pre-shared key.
type Backend struct {
	Type     string          `json:"type"`
	Settings json.RawMessage `json:"settings"`
}

func (l *Ledger) backendsPath(slot Slot) string {
	return l.path(overlaysDir, "backends-"+overlayFile(slot))
}

// Backends returns an overlay's record, which is empty if it is missing or corrupt.
func (l *Ledger) Backends(overlay Overlay) (backends Backends) {
	data, err := os.ReadFile(l.backendsPath(overlay.Slot))
	if err != nil || json.Unmarshal(data, &backends) != nil || backends.SubnetFile != overlay.SubnetFile {
		return Backends{}
	}
	return backends
}

// SetBackends replaces an overlay's record. The caller holds the lock of that overlay's agent.
func (l *Ledger) SetBackends(overlay Overlay, backends Backends) error {
	backends.SubnetFile = overlay.SubnetFile
	path, data := l.backendsPath(overlay.Slot), cni.JSON(backends)
	if known, _ := os.ReadFile(path); bytes.Equal(known, data) {
		return nil
	} else if err := replaceFile(path, data, atomicfile.Options{Temp: path + draftSuffix, Durable: true}); err != nil {
		return cni.IOFailure.Errorf("write %s: %w", path, err)
	}
	return nil
}
