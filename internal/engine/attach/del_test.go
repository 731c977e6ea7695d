package attach

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// DEL may succeed only if every failure in it is one that the reaper can make up for.
func TestDeferredFailures(t *testing.T) {
	wrap := func(err error) error { return fmt.Errorf("remove: %w", err) }
	for _, c := range []struct {
		err  error
		want bool
	}{
		{nil, false},
		{unix.EBUSY, false},
		{wrap(unix.EROFS), true},
		{errors.Join(wrap(errOffHost), wrap(delegate.ErrNotFound)), true},
		{errors.Join(wrap(errOffHost), unix.EBUSY), false},
		{wrap(errors.Join(errOffHost, wrap(errors.Join(unix.EROFS, unix.EBUSY)))), false},
	} {
		if got := deferred(c.err); got != c.want {
			t.Errorf("deferred(%q) = %t, want %t", c.err, got, c.want)
		}
	}
}

// A DEL that the record does not speak for goes on to what the reference plugins may have left.
func TestHadStep(t *testing.T) {
	bridge, group := ledger.Step{Plugin: "bridge"}, ledger.Step{Plugin: "networks", Parts: ledger.Parts{Group: new(ledger.Group)}}
	for name, c := range map[string]struct {
		plugin string
		role   Role
		record *ledger.Record
		want   bool
	}{
		"no record":                    {"bridge", Link, nil, false},
		"its own step":                 {"bridge", Link, &ledger.Record{Steps: []ledger.Step{bridge}}, true},
		"only another plugin's step":   {"portmap", Meta, &ledger.Record{Steps: []ledger.Step{bridge}}, false},
		"a group's parent":             {"multus", Link, &ledger.Record{Steps: []ledger.Step{group}}, true},
		"a group's member":             {"multus", Link, &ledger.Record{Parent: new(ledger.Key), Steps: []ledger.Step{bridge}}, true},
		"a plugin that follows multus": {"portmap", Meta, &ledger.Record{Steps: []ledger.Step{group}}, false},
	} {
		if got := (&deletion{Engine: &Engine{plugin: c.plugin}, role: c.role, record: c.record}).hadStep(); got != c.want {
			t.Errorf("%s: got %t, want %t", name, got, c.want)
		}
	}
}
