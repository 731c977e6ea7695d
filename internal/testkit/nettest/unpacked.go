package nettest

import (
	"os"
	"path/filepath"
)

// Unpacked returns the root of a Debian package that scripts/packages.sh has unpacked, for a caller inside the checkout.
func (h *Host) Unpacked(name string) string {
	h.t.Helper()
	for dir, _ := os.Getwd(); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		root := filepath.Join(dir, ".cache", name)
		if _, err := os.Stat(root); err == nil {
			return root
		}
	}
	h.t.Fatalf("the package %s is not unpacked; run scripts/packages.sh", name)
	return ""
}
