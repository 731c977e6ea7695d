package agent

import (
	"strings"
	"testing"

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

// difference lists the lines that were lost, with "-", and gained, with "+".
func difference(before, after string) string {
	return strings.Join(nettest.Diff(strings.Split(before, "\n"), strings.Split(after, "\n")), "\n")
}
