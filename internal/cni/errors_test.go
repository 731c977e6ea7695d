package cni

import (
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

func TestLockErrorsHaveCodes(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	held, err := filelock.Byte(path, 0, false)
	if err != nil {
		t.Fatal(err)
	}
	defer held.Release()
	_, busy := filelock.Byte(path, 0, false)
	_, timeout := filelock.ByteWithin(path, 0, time.Millisecond)
	_, open := filelock.Whole(filepath.Join(path, "below a file"), 0o600)
	for _, test := range []struct {
		err  error
		want Code
	}{
		{busy, Internal},
		{timeout, TryAgainLater},
		{fmt.Errorf("reserve: %w", open), IOFailure},
		{NotAvailable.Errorf("status: %w", timeout), NotAvailable},
		{errors.Join(busy, timeout, PortTaken.Errorf("taken")), TryAgainLater},
		{errors.Join(PortTaken.Errorf("taken"), open), PortTaken},
	} {
		if got := CodeOf(test.err); got != test.want {
			t.Errorf("CodeOf(%q) = %d, want %d", test.err, got, test.want)
		}
	}
}
