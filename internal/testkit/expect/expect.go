// Package expect has the assertions that the tests of the built programs share.
// Each marks the test as failed and lets it go on, except Decode.
package expect

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Equal requires two values to be deeply equal.
func Equal[T any](t nettest.TB, what string, got, want T) {
	t.Helper()
	// Without the option, cmp panics on a type with unexported fields, such as netip.Prefix.
	if diff := cmp.Diff(want, got, cmp.Exporter(func(reflect.Type) bool { return true })); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// Contains requires a text to have each of the phrases. A phrase that starts with "!" must be absent instead.
func Contains(t nettest.TB, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if unwanted, negated := strings.CutPrefix(phrase, "!"); negated {
			Lacks(t, text, unwanted)
		} else if !strings.Contains(text, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}

// Lacks requires a text to have none of the phrases.
func Lacks(t nettest.TB, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if strings.Contains(text, phrase) {
			t.Errorf("%q must not be in:\n%s", phrase, text)
		}
	}
}

// AnyCode makes Refused accept every error code.
const AnyCode = 0

// Refused requires err to be a plugin's error answer with this code, whose message passes Contains.
func Refused(t nettest.TB, err error, code int, phrases ...string) {
	t.Helper()
	if refusal, ok := errors.AsType[*nettest.Error](err); !ok || code != AnyCode && refusal.Code != code {
		t.Errorf("got %.400v, want a refusal with code %d and %q", err, code, phrases)
	} else {
		Contains(t, refusal.Msg, phrases...)
	}
}

// Decode returns the value of a JSON text, and ends the test if it has none.
func Decode[T any](t nettest.TB, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}
