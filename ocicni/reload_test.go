package ocicni

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/cleatnet/cleat/internal/cni/conflist"
)

// catalogOf returns a catalog with one network, whose plugin is a shell script.
func catalogOf(t *testing.T, script string) (c *catalog, plugin string) {
	t.Helper()
	dir := t.TempDir()
	for name, text := range map[string]string{
		"a.conf": `{"cniVersion": "1.0.0", "name": "a", "type": "plugin"}`,
		"plugin": "#!/bin/sh\n" + script,
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	return newCatalog(dir, "", conflist.Runner{BinDirs: []string{dir}}), filepath.Join(dir, "plugin")
}

func TestVersionIsAskedOnceForEachBuild(t *testing.T) {
	c, plugin := catalogOf(t, `printf . >>$0.runs; echo '{"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}'`)
	for range 3 {
		if err := c.reload(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	if runs, err := os.ReadFile(plugin + ".runs"); string(runs) != "." || c.defaultName() != "a" {
		t.Errorf("runs: %q (%v), default network: %q; want one run and a", runs, err, c.defaultName())
	}
	if err := os.WriteFile(plugin, []byte("#!/bin/sh\nexit 1"), 0); err != nil {
		t.Fatal(err)
	}
	if _, problems := c.load(t.Context()); len(problems) != 1 {
		t.Errorf("got the problems %v, want one with the new build", problems)
	}
}

func TestPluginThatHangsOnVersionIsSkipped(t *testing.T) {
	c, _ := catalogOf(t, "sleep 600")
	c.versions.timeout = time.Millisecond
	for range 2 {
		networks, problems := c.load(t.Context())
		if len(networks) != 0 || !strings.Contains(problems[0].Error(), "did not answer VERSION") {
			t.Fatalf("got %v and the problems %v", networks, problems)
		}
		c.versions.timeout = time.Hour // It must not be asked again so soon.
	}
}

func TestWatcherErrorStartsANewRound(t *testing.T) {
	broken := &fsnotify.Watcher{Errors: make(chan error, 1)}
	broken.Errors <- fsnotify.ErrEventOverflow
	watched{t.TempDir()}.await(t.Context(), broken)
	if len(broken.Errors) != 0 {
		t.Error("the round ended without seeing the error")
	}
}
