package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

// EventKind says what happened.
type EventKind string

// The kinds of event.
const (
	Added    EventKind = "add"
	Deleted  EventKind = "del"
	Failed   EventKind = "failure"
	TookOver EventKind = "takeover"
	Reaped   EventKind = "reap"
	Spared   EventKind = "would-reap"
	Restored EventKind = "restore"
	Warned   EventKind = "warning"
)

// Event is one line of the log. Runtimes discard a plugin's stderr, so this is
// the only account of what Cleat did and why.
type Event struct {
	Time   time.Time `json:"time"`
	Kind   EventKind `json:"kind"`
	Plugin string    `json:"plugin,omitempty"`
	Key
	Pod    Pod    `json:"pod,omitzero"`
	Detail string `json:"detail,omitempty"`
}

const (
	// The log is two files of about this size each.
	maxLogBytes    = 1 << 20
	maxDetailBytes = 2000
	maxNameBytes   = 255
)

func (l *Ledger) logPaths() (older, newer string) {
	return l.path("events.log.1"), l.path("events.log")
}

// Log appends an event. A log that cannot be written must not fail a DEL, so it
// reports nothing.
func (l *Ledger) Log(event Event) {
	event.Time = time.Now().UTC()
	event.Detail = clip(event.Detail, maxDetailBytes)
	for _, name := range []*string{
		&event.Network, &event.ContainerID, &event.IfName, &event.Pod.Namespace, &event.Pod.Name, &event.Pod.UID,
	} {
		*name = clip(*name, maxNameBytes)
	}
	line, err := json.Marshal(event)
	if err != nil || l.ReadOnly {
		return
	}
	older, newer := l.logPaths()
	var file *os.File
	if inDirectory(newer, func() (err error) {
		file, err = os.OpenFile(newer, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
		return err
	}) != nil {
		return
	}
	defer file.Close()
	// The line break comes first, so that a half-written line never spoils the next one.
	_, _ = file.Write(append([]byte{'\n'}, line...))

	if written, err := file.Stat(); err == nil && written.Size() >= maxLogBytes {
		lock, err := filelock.Byte(newer, 0, false)
		if err != nil {
			return
		}
		defer lock.Release()
		if current, err := os.Stat(newer); err == nil && os.SameFile(written, current) {
			_ = os.Rename(newer, older)
		}
	}
}

func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return text[:limit] + "..."
}

// Events returns the log, oldest first, without any corrupt lines.
func (l *Ledger) Events() ([]Event, error) {
	older, newer := l.logPaths()
	var events []Event
	for _, path := range []string{older, newer} {
		data, err := os.ReadFile(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("read the event log: %w", err)
		}
		for line := range bytes.Lines(data) {
			var event Event
			if json.Unmarshal(line, &event) == nil {
				events = append(events, event)
			}
		}
	}
	return events, nil
}
