package agent

import (
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// The agent is ready only once the cluster answers, and a runtime that waits for it may be what runs etcd.
func TestUnitHoldsNoRuntimeBack(t *testing.T) {
	t.Parallel()
	unit, err := os.ReadFile("../../deploy/systemd/cleatd.service")
	if err != nil {
		t.Fatal(err)
	}
	expect.Contains(t, string(unit), "\nType=notify\n", "\nTimeoutStartSec=90\n")
	expect.Lacks(t, string(unit), "\nBefore=")
}
