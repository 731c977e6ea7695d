package nettest

import (
	"os"
	"path/filepath"
	"slices"
)

// Reference is where Debian's package has the reference plugins.
const Reference = "/usr/lib/cni"

// Mixed returns a directory of Cleat's plugins, with the named ones from the reference.
func Mixed(t TB, theirs ...string) string {
	t.Helper()
	ours, err := os.ReadDir(Plugins)
	if err != nil {
		t.Fatalf("%v", err)
	}
	names, dir := slices.Clone(theirs), t.TempDir()
	for _, entry := range ours {
		names = append(names, entry.Name())
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		from := Plugins
		if slices.Contains(theirs, name) {
			from = Reference
		}
		if err := os.Symlink(filepath.Join(from, name), filepath.Join(dir, name)); err != nil {
			t.Fatalf("%v", err)
		}
	}
	return dir
}
