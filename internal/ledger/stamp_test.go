package ledger

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

// A call renews the stamp after its own change. That must not hide that the directory has gone meanwhile.
func TestStampAfterAChangeDuringACall(t *testing.T) {
	for name, c := range map[string]struct {
		change func(dir string) error
		want   bool
	}{
		"the call's own file": {func(dir string) error { return touch(filepath.Join(dir, "10.0.0.2")) }, true},
		"deleted":             {os.RemoveAll, false},
		"restored":            {func(dir string) error { return errors.Join(os.Rename(dir, dir+".old"), os.Mkdir(dir, 0o700)) }, false},
	} {
		dir := t.TempDir()
		stamp := (&Ledger{RunDir: t.TempDir()}).LeasesStamp(dir)
		stamp.Set(nil)
		_, _, renew := stamp.Verify()
		if err := c.change(dir); err != nil {
			t.Fatal(err)
		}
		if renew(); stamp.Verified() != c.want {
			t.Errorf("%s: verified is %t, want %t", name, !c.want, c.want)
		}
	}
}
