package agent

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// CNI's error codes.
const (
	invalidConfig = 7
	tryAgainLater = 11
	notAvailable  = 50
)

// each runs a parallel subtest for each row.
func each[Row any](t *testing.T, rows map[string]Row, test func(*testing.T, Row)) {
	t.Parallel()
	for name, row := range rows {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, row)
		})
	}
}

// await is Eventually at a pace that suits conditions which start programs.
func await(t *testing.T, what string, cond func() bool) {
	t.Helper()
	nettest.Eventually(t, what, func() bool {
		if cond() {
			return true
		}
		time.Sleep(nettest.Scaled(35 * time.Millisecond))
		return false
	})
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %v\nwant %v", what, got, want)
	}
}

func wantIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func wantNotIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is in:\n%s", part, text)
		}
	}
}

// wantRefusal takes any code for 0.
func wantRefusal(t *testing.T, err error, code int, words ...string) {
	t.Helper()
	refusal, ok := errors.AsType[*nettest.Error](err)
	if !ok || code != 0 && refusal.Code != code {
		t.Errorf("got %v, want a refusal with code %d about %q", err, code, words)
		return
	}
	wantIn(t, refusal.Error(), words...)
}

// difference lists the lines that were lost, with "-", and gained, with "+".
func difference(before, after string) string {
	return strings.Join(nettest.Diff(strings.Split(before, "\n"), strings.Split(after, "\n")), "\n")
}
