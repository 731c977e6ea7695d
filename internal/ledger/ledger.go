// Package ledger stores what Cleat has made and for whom: records, the claims
// and locks that keep calls from harming each other, and the event log.
package ledger

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/cni"
)

var (
	// ErrCorrupt marks a record that cannot be decoded, as after a power cut or on a faulty disk.
	ErrCorrupt = errors.New("the record is corrupt")
	// ErrNewerFormat marks a record that only a later release may touch.
	ErrNewerFormat = errors.New("the record is from a newer release of Cleat")
)

// Ledger is the state of one host.
type Ledger struct {
	// StateDir survives a reboot, and RunDir must not.
	StateDir, RunDir string
	// ReadOnly is for commands that only look. They leave no cache, event or lock file.
	ReadOnly bool
}

// FromEnvironment returns the host's ledger. It changes no file.
func FromEnvironment() *Ledger {
	return &Ledger{
		StateDir: cmp.Or(os.Getenv("CLEAT_STATE_DIR"), "/var/lib/cni/cleat"),
		RunDir:   cmp.Or(os.Getenv("CLEAT_RUN_DIR"), usualRunDir()),
	}
}

// usualRunDir keeps a rootless runtime apart from root. RootlessKit gives it a /run of its own, but fills
// that with links into a copy of the machine's, named .ro and a number, where root's directory is closed.
func usualRunDir() string {
	const dir = "/run/cleat"
	if target, _ := os.Readlink(dir); strings.HasPrefix(target, ".ro") {
		return dir + "-rootless"
	}
	return dir
}

const (
	recordsDir   = "attachments"
	recordSuffix = ".json"
	draftSuffix  = ".draft"
	claimDraft   = "claim" + draftSuffix
)

func (l *Ledger) path(elements ...string) string {
	return filepath.Join(l.StateDir, filepath.Join(elements...))
}

// Exists reports whether anything was ever recorded.
func (l *Ledger) Exists() bool { return exists(l.path(recordsDir)) }

// RecordPath returns the file of an attachment's record.
func (l *Ledger) RecordPath(tag Tag) string { return l.path(recordsDir, string(tag)+recordSuffix) }

func (l *Ledger) draftPath(tag Tag) string { return l.path(recordsDir, string(tag)+draftSuffix) }

// Load returns an attachment's record, or nil if it has none. It needs no lock.
func (l *Ledger) Load(tag Tag) (*Record, error) { return load(l.RecordPath(tag), tag) }

func load(path string, tag Tag) (*Record, error) {
	data, err := os.ReadFile(path)
	return decode(path, tag, data, err)
}

// decode takes the outcome of reading a record's file.
func decode(path string, tag Tag, data []byte, err error) (*Record, error) {
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, cni.IOFailure.Errorf("read a record: %w", err)
	}
	record := new(Record)
	if err = json.Unmarshal(data, record); err != nil {
		// A later release may have changed any other field.
		_ = json.Unmarshal(data, &struct{ Format *int }{&record.Format})
	}
	switch {
	case record.Format > Format:
		return nil, fmt.Errorf("%s has format %d: %w; upgrade Cleat", path, record.Format, ErrNewerFormat)
	case err != nil:
		return nil, fmt.Errorf("%s: %w: %w", path, ErrCorrupt, err)
	case record.Format < 1 || record.Tag() != tag:
		return nil, fmt.Errorf("%s: %w: it does not describe this attachment", path, ErrCorrupt)
	}
	return record, nil
}

// Prepare has encoding/json study a record's types, which takes it half a
// millisecond. A call can have that done on another core before its first Save.
func Prepare() { _, _ = json.Marshal(Record{}) }

// Save replaces the record atomically. The caller holds the attachment's lock.
//
// A power cut ends every container, so a record need not reach the disk, unless
// it is the only trace of what may be held off the host.
func (l *Ledger) Save(record *Record) error {
	if record.Format = record.format(); l.RunDir != "" {
		record.Saved = Now()
	}
	data, err := json.Marshal(record)
	if err != nil {
		return fmt.Errorf("encode the record: %w", err)
	}
	durable := slices.ContainsFunc(record.Steps, func(step Step) bool { return step.Delegate != nil || step.Pooled != nil })
	tag := record.Tag()
	options := atomicfile.Options{Temp: l.draftPath(tag), Durable: durable, Exchange: true}
	if err := replaceFile(l.RecordPath(tag), append(data, '\n'), options); err != nil {
		return cni.IOFailure.Errorf("write the record (%s must be writable and have room): %w", l.StateDir, err)
	}
	// A step that is being made is saved again in a moment.
	if durable || !slices.ContainsFunc(record.Steps, func(step Step) bool { return !step.Done && step.Failed.IsZero() }) {
		l.writeCopy(tag, data)
	}
	return nil
}

// Delete forgets an attachment. The caller holds its lock.
func (l *Ledger) Delete(tag Tag) error {
	l.ForgetYielded(tag)
	_ = remove(l.copyPath(tag)) // A copy that stays is that of a dead attachment, which is reaped if it is put back.
	if err := errors.Join(remove(l.draftPath(tag)), remove(l.RecordPath(tag))); err != nil {
		return cni.IOFailure.Errorf("delete the record: %w", err)
	}
	return nil
}

// Tags lists, in order, the attachments with a record or a killed call's draft of one.
func (l *Ledger) Tags() ([]Tag, error) { return tagsIn(l.path(recordsDir)) }

func tagsIn(dir string) ([]Tag, error) {
	names, err := list(dir)
	if err != nil {
		return nil, err
	}
	tags := make([]Tag, 0, len(names))
	for _, name := range names {
		stem, _, _ := strings.Cut(name, ".")
		if tag, ok := ParseTag(stem); ok {
			tags = append(tags, tag)
		}
	}
	slices.Sort(tags)
	return slices.Compact(tags), nil
}

// Entry is a record, or the reason why it cannot be read.
type Entry struct {
	Tag    Tag
	Record *Record
	Err    error
}

// All reads the whole ledger.
func (l *Ledger) All() ([]Entry, error) {
	tags, err := l.Tags()
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, 0, len(tags))
	for _, tag := range tags {
		if record, err := l.Load(tag); record != nil || err != nil {
			entries = append(entries, Entry{tag, record, err})
		}
	}
	return entries, nil
}

// Records returns all that can be read.
func (l *Ledger) Records() ([]*Record, error) {
	entries, err := l.All()
	return Readable(entries), err
}

// Readable returns the entries' records, without those that cannot be read.
func Readable(entries []Entry) (records []*Record) {
	for _, entry := range entries {
		if entry.Record != nil {
			records = append(records, entry.Record)
		}
	}
	return records
}
