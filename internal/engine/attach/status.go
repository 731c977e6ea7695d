package attach

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Status answers STATUS. A runtime takes any failure, and any long wait, for a node
// that is not ready, and Kubernetes then evicts its pods. So it fails only for a bad
// configuration, or until the node is first ready in this boot.
//
// validate examines the configuration. probe follows it, and says why the node cannot start pods yet.
func (e *Engine) Status(network string, config []byte, validate, probe func() error) error {
	own := ledger.Ready{Epoch: e.Epoch, Network: network, Plugin: e.plugin, Config: fmt.Sprintf("%x", sha256.Sum256(config))}
	notes := e.Ledger.ReadySinceBoot(e.Epoch)
	// If this configuration were refused now, it would be for a change in a file or a program that it names.
	if slices.ContainsFunc(notes, func(note ledger.Ready) bool { return note.Plugin == own.Plugin && note.Config == own.Config }) {
		return nil
	}
	err := validate()
	switch {
	case cni.CodeOf(err).BlamesInput():
		return err
	case e.wasReady(own, notes):
		if err != nil {
			own.Config = ""
		}
	default:
		if err == nil {
			err = probe()
		}
		if cni.CodeOf(err) == cni.Degraded {
			return err
		} else if err != nil {
			return cni.NotAvailable.Errorf("%w", err)
		}
	}
	e.Ledger.NoteReady(own)
	return nil
}

// wasReady reports whether the node has been ready in this boot. Running containers count too, since the ledger has no
// note after an upgrade, after a switch from other plugins, or on a disk that is full or has been cleared.
func (e *Engine) wasReady(own ledger.Ready, notes []ledger.Ready) bool {
	// The earlier plugins of a list say nothing of the later ones.
	if slices.ContainsFunc(notes, func(note ledger.Ready) bool { return note.Network != own.Network || note.Plugin == own.Plugin }) {
		return true
	}
	running, _ := e.Occupants()
	return len(running) > 0 || migrate.AnyRunning()
}
