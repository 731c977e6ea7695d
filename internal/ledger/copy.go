package ledger

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
)

// StateDir gets deleted, damaged and restored from backups while containers run, and the kernel holds
// only hashes of most that a record says. So each record has a copy in RunDir, which lasts as long as its container can.

func (l *Ledger) copyPath(tag Tag) string {
	return filepath.Join(l.RunDir, recordsDir, string(tag)+recordSuffix)
}

// writeCopy reports no error, since no call may fail for its copy. Readers pass over a corrupt one.
func (l *Ledger) writeCopy(tag Tag, data []byte) {
	if path := l.copyPath(tag); l.RunDir != "" {
		_ = inDirectory(path, func() error { return os.WriteFile(path, append(data, '\n'), 0o600) })
	}
}

// HasCopy reports whether a record has a copy, even a corrupt one.
func (l *Ledger) HasCopy(tag Tag) bool { return exists(l.copyPath(tag)) }

// Copies lists, in order, the attachments whose record has a copy.
func (l *Ledger) Copies() ([]Tag, error) { return tagsIn(filepath.Join(l.RunDir, recordsDir)) }

// EnsureCopy copies a record that has no readable copy. The caller keeps the attachment's calls out meanwhile.
func (l *Ledger) EnsureCopy(tag Tag) {
	if copied, _ := load(l.copyPath(tag), tag); copied != nil {
		return
	}
	if data, err := os.ReadFile(l.RecordPath(tag)); err == nil {
		l.writeCopy(tag, bytes.TrimSpace(data))
	}
}

// Latest is Load, unless the record is missing, corrupt or older than its copy. It then returns the copy, for the caller to Save.
func (l *Ledger) Latest(tag Tag) (_ *Record, copied bool, _ error) {
	data, err := os.ReadFile(l.RecordPath(tag))
	stored, err := decode(l.RecordPath(tag), tag, data, err)
	if err != nil && !errors.Is(err, ErrCorrupt) {
		return nil, false, err
	}
	copyData, copyErr := os.ReadFile(l.copyPath(tag))
	if bytes.Equal(data, copyData) {
		return stored, false, err
	}
	if other, _ := decode(l.copyPath(tag), tag, copyData, copyErr); other != nil && (stored == nil || other.supersedes(stored)) {
		return other, true, nil
	}
	return stored, false, err
}

// Outdated reports whether Latest would return the copy. It decodes nothing if the two files are the same.
func (l *Ledger) Outdated(tag Tag) (copied bool) {
	stored, _ := os.ReadFile(l.RecordPath(tag))
	if other, _ := os.ReadFile(l.copyPath(tag)); !bytes.Equal(stored, other) {
		_, copied, _ = l.Latest(tag)
	}
	return copied
}

// DeleteStale deletes a record that is out of date. It keeps a later copy, for when there is room to put that back.
func (l *Ledger) DeleteStale(tag Tag) error {
	if l.Outdated(tag) {
		return remove(l.RecordPath(tag))
	}
	return l.Delete(tag)
}

func (r *Record) supersedes(stored *Record) bool {
	if r.Epoch.Boot == stored.Epoch.Boot && stored.Saved != 0 {
		return r.Saved > stored.Saved
	}
	return r.Created.After(stored.Created)
}
