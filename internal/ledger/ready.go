package ledger

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
)

// Ready notes that a plugin's STATUS has succeeded. It is kept in StateDir, so
// that it outlasts a deleted RunDir, and its epoch limits it to one boot.
type Ready struct {
	Epoch   Epoch  `json:"epoch"`
	Network string `json:"network"`
	Plugin  string `json:"plugin"`
	// Config is the digest of the configuration, if that could be validated.
	Config string `json:"config,omitempty"`
}

const readyDir = "ready"

// NoteReady replaces the note of a network's plugin, if it can. One that is half written is not valid JSON, and so
// counts as missing.
func (l *Ledger) NoteReady(note Ready) {
	sum := sha256.Sum256([]byte(note.Network + "\x00" + note.Plugin))
	path := l.path(readyDir, fmt.Sprintf("%x.json", sum[:tagBytes]))
	data, _ := json.Marshal(note) // Nothing in it can fail to encode.
	_ = replaceFile(path, data, atomicfile.Options{Temp: path + draftSuffix, Exchange: true})
}

// ReadySinceBoot returns the notes that were written in the boot of an epoch.
func (l *Ledger) ReadySinceBoot(now Epoch) (notes []Ready) {
	names, _ := list(l.path(readyDir))
	for _, name := range names {
		var note Ready
		if data, err := os.ReadFile(l.path(readyDir, name)); err == nil &&
			json.Unmarshal(data, &note) == nil && !now.RebootedSince(note.Epoch) {
			notes = append(notes, note)
		}
	}
	return notes
}
