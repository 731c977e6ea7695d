package nettest

import (
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Drift is what Chain returns for a CHECK that has succeeded, but has repaired or logged something.
// A runtime would see no error. A test gets one, so that a CHECK with no error also proves that nothing had drifted.
type Drift struct{ Repaired, Logged string }

func (d *Drift) Error() string {
	return "CHECK succeeded, and repaired [" + d.Repaired + "] and logged [" + d.Logged + "]"
}

// driftSince returns what CHECK has repaired or logged for a container since start. It runs inside Do.
func (h *Host) driftSince(start time.Time, containerID string) error {
	book := ledger.Ledger{StateDir: "/var/lib/cni/cleat"}
	for _, setting := range h.Env {
		if dir, ok := strings.CutPrefix(setting, "CLEAT_STATE_DIR="); ok {
			book.StateDir = dir
		}
	}
	events, _ := book.Events() // Some tests have made the log unreadable.
	var repaired, logged []string
	for _, event := range events {
		if event.Time.Before(start) || event.ContainerID != containerID {
			continue
		} else if detail, ok := strings.CutPrefix(event.Detail, "CHECK repaired: "); ok {
			repaired = append(repaired, detail)
		} else if detail, ok := strings.CutPrefix(event.Detail, "CHECK: "); ok && event.Kind == ledger.Warned {
			logged = append(logged, detail)
		}
	}
	if len(repaired)+len(logged) == 0 {
		return nil
	}
	return &Drift{strings.Join(repaired, "; "), strings.Join(logged, "; ")}
}

// Repaired fails the test unless a CHECK has succeeded, has repaired what the text names, and has left nothing.
func Repaired(t TB, err error, text string) {
	t.Helper()
	if drift, ok := errors.AsType[*Drift](err); !ok || drift.Logged != "" || !strings.Contains(drift.Repaired, text) {
		t.Fatalf("got %v, want CHECK to succeed and to repair %q", err, text)
	}
}

// Logged fails the test unless a CHECK has succeeded, and has logged the text.
func Logged(t TB, err error, text string) {
	t.Helper()
	if drift, ok := errors.AsType[*Drift](err); !ok || drift.Logged == "" || !strings.Contains(drift.Logged, text) {
		t.Fatalf("got %v, want CHECK to succeed and to log %q", err, text)
	}
}

// Drifted fails the test unless `cleat inspect`, which repairs nothing, finds a container to differ from its record in the text.
func (h *Host) Drifted(containerID, text string) {
	h.t.Helper()
	var reports []struct{ Drift []string }
	if err := json.Unmarshal([]byte(h.Cleat("inspect --json "+containerID)), &reports); err != nil {
		h.t.Fatalf("cleat inspect: %v", err)
	}
	for _, report := range reports {
		if len(report.Drift) > 0 && strings.Contains(strings.Join(report.Drift, "; "), text) {
			return
		}
	}
	h.t.Fatalf("cleat inspect finds the drift %q in %s, want %q", reports, containerID, text)
}
