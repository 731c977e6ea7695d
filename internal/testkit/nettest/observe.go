package nettest

import (
	"encoding/json"
	"slices"
	"strings"
)

// Changes lists the facts that a snapshot has gained, with "+", and lost, with "-".
func (h *Host) Changes(before []string) []string {
	h.t.Helper()
	return Diff(before, h.Snapshot())
}

// Diff lists the facts that were lost and gained, in whatever order they stand.
func Diff(before, now []string) (changes []string) {
	now = slices.Clone(now)
	for _, fact := range before {
		if i := slices.Index(now, fact); i >= 0 {
			now = slices.Delete(now, i, i+1)
		} else {
			changes = append(changes, "- "+fact)
		}
	}
	for _, fact := range now {
		changes = append(changes, "+ "+fact)
	}
	return changes
}

// Unchanged fails the test unless the host is as in the snapshot.
func (h *Host) Unchanged(before []string) {
	h.t.Helper()
	if changes := h.Changes(before); len(changes) > 0 {
		h.t.Fatalf("the host has changed:\n%s\n%s", strings.Join(changes, "\n"), h.Cleat("events | tail -n 20"))
	}
}

// Event is a line of `cleat events`.
type Event struct{ Kind, Plugin, ContainerID, Detail string }

// Events returns the log's events of one kind.
func (h *Host) Events(kind string) (events []Event) {
	h.t.Helper()
	if err := json.Unmarshal([]byte(h.Cleat("events --json")), &events); err != nil {
		h.t.Fatalf("cleat events: %v", err)
	}
	return slices.DeleteFunc(events, func(event Event) bool { return event.Kind != kind })
}

// States returns what `cleat ps` says of each container.
func (h *Host) States() map[string]string {
	h.t.Helper()
	var rows []struct{ ContainerID, State string }
	if err := json.Unmarshal([]byte(h.Cleat("ps --json")), &rows); err != nil {
		h.t.Fatalf("cleat ps: %v", err)
	}
	states := map[string]string{}
	for _, row := range rows {
		states[row.ContainerID] = row.State
	}
	return states
}
