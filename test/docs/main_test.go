// Package docs checks the manual: it runs the getting-started pages and the example networks, and follows every link.
// The pages that need Kubernetes or Podman 5 are run by test/e2e.
package docs

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// root is the top of the repository.
	root     = "../.."
	confined = "CLEAT_TEST_CONFINED"
)

func TestMain(m *testing.M) {
	if os.Getenv(confined) != "" {
		os.Exit(nettest.MainWithAgent(m.Run))
	}
	// In a PID namespace, no container outlives the tests. The shell stays as PID 1 to reap orphans.
	unshare := []string{"unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", `printf init >/proc/self/comm; "$@"; exit`, "init"}
	err := syscall.Exec("/usr/bin/unshare", slices.Concat(unshare, os.Args), append(os.Environ(), confined+"=1"))
	fmt.Fprintln(os.Stderr, "make a PID namespace:", err)
	os.Exit(1)
}

// files returns the paths of the repository's files that have one of the extensions. It leaves out what builds make.
func files(t *testing.T, extensions ...string) (paths []string) {
	t.Helper()
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != root && (strings.HasPrefix(entry.Name(), ".") || path == root+"/bin" || path == root+"/dist"):
			return filepath.SkipDir
		case slices.Contains(extensions, filepath.Ext(path)):
			paths = append(paths, path)
		}
		return nil
	})
	if err != nil || len(paths) == 0 {
		t.Fatalf("found %d files with the extensions %q: %v", len(paths), extensions, err)
	}
	return paths
}
