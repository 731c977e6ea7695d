package ocicni_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// awaitDefault never makes the library reload, so only the watcher can satisfy it.
func (n *node) awaitDefault(name string) {
	n.t.Helper()
	nettest.Eventually(n.t, "the default network "+name, func() bool { return n.cni.GetDefaultNetworkName() == name })
}

func TestWatcherFollowsEveryChange(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.startWatching("")
	expect.Equal(t, "what was made", n.Sh("stat -c %%F %s", n.conf), "directory")
	n.write("90-z.conflist", network("z", "1.0.0", 1))
	n.awaitDefault("z")

	t.Log("a file comes before its plugin, and the plugin before its mode")
	n.write("10-a.conflist", list("a", "1.0.0", `{"type": "late"}`))
	n.check(os.WriteFile(filepath.Join(n.extra, "late"), []byte(spyScript), 0o644))
	n.write("80-y.conflist", network("y", "1.0.0", 2))
	n.awaitDefault("y")
	n.check(os.Chmod(filepath.Join(n.extra, "late"), 0o755))
	n.awaitDefault("a")

	t.Log("a list gets its only plugin from a drop-in")
	n.write("05-d.conflist", `{"cniVersion": "1.0.0", "name": "d"}`)
	n.write("d/README", "")
	n.remove("10-a.conflist")
	n.awaitDefault("y")
	n.write("d/10.conf", `{"type": "loopback"}`)
	n.awaitDefault("d")

	t.Log("a network that is not the default goes")
	n.remove("90-z.conflist")
	absent := n.newPod("p", "z")
	absent.NetNS = ""
	nettest.Eventually(t, "z to go", func() bool {
		_, err := n.trySetUp(t.Context(), absent)
		return err.Error() == "failed to find requested network name z"
	})

	t.Log("the directory, and then its parent, is removed or replaced")
	for i, dir := range []string{n.conf, filepath.Dir(n.conf)} {
		n.check(os.RemoveAll(dir))
		n.awaitDefault("")
		n.write("a.conflist", network("again", "1.0.0", 1))
		n.awaitDefault("again")
		n.check(os.Rename(dir, fmt.Sprint(dir, i)))
		n.write("a.conflist", network("moved", "1.0.0", 1))
		n.awaitDefault("moved")
	}
	n.check(n.cni.Shutdown())
	n.check(n.cni.Shutdown())
}

func TestUnwatchedLibraryRecoversFromAnEmptyStart(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.start()
	n.write("a.conflist", network("a", "1.0.0", 1))
	n.setUp(n.newPod("p"))
	n.write("b.conflist", network("b", "1.0.0", 2))
	n.setUp(n.newPod("q", "b"))
}

func TestNoPodStartsWithFewerNetworksThanItAskedFor(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("10-plain.conflist", network("plain", "1.0.0", 1))
	n.startWatching("multi")
	expect.Equal(t, "the default", n.cni.GetDefaultNetworkName(), "multi")
	n.wantError(n.status(), "no CNI configuration file")
	n.failSetUp(n.newPod("p"), "no CNI configuration file")
	n.failSetUp(n.newPod("q", "plain", "multi"), "failed to find requested network name multi")
	expect.Equal(t, "leases", n.Leases("plain"), words(""))
	n.write("20-multi.conflist", network("multi", "1.0.0", 2))
	expect.Equal(t, "the network", n.setUp(n.newPod("r"))[0].Name, "multi")
}

func TestMissingPluginDoesNotChangeTheDefault(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	s := n.newSpy("spy")
	n.write("a.conflist", list("a", "1.0.0", s.plugin))
	n.write("b.conflist", network("b", "1.0.0", 1))
	n.start()
	n.check(os.Remove(s.path))
	n.failSetUp(n.newPod("p", "unknown"), "failed to find") // This reloads.
	expect.Equal(t, "the default", n.cni.GetDefaultNetworkName(), "a")
	n.wantError(n.status(), `failed to find plugin "spy"`)
}

func TestPluginThatIsBeingWrittenIsWaitedFor(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	first, second := n.newSpy("first"), n.newSpy("second")
	n.write("a.conflist", list("a", "1.0.0", first.plugin, second.plugin))
	n.start()
	writer, err := os.OpenFile(second.path, os.O_WRONLY, 0)
	n.check(err)
	p, done := n.newPod("p"), make(chan error)
	go func() { _, err := n.trySetUp(t.Context(), p); done <- err }()
	nettest.Eventually(t, "the first plugin to end", func() bool {
		_, err := os.Stat(fmt.Sprint("/proc/", first.last("ADD").PID))
		return err != nil
	})
	n.Sh("true") // Give the library time to find the file busy.
	n.check(errors.Join(writer.Close(), <-done))
}

func TestPodsComeAndGoThroughBadFilesAndReinstalls(t *testing.T) {
	n := newNode(t, t.TempDir())
	install := func() { n.Sh("%s/cleat install --bin-dir %s", nettest.Plugins, n.BinDir) }
	install()
	good := network("good", "1.1.0", 1, portmap)
	n.write("10-good.conflist", good)
	n.write("20-wrong.conflist", network("wrong", "1.1.0", 2))
	n.startWatching("")
	wantClean := n.baseline(n.newPod("warm").publish("good", 8080))

	// This plugin process waits for its input, with the program's file in use.
	blocked := exec.Command(filepath.Join(n.BinDir, "bridge"))
	blocked.Env = []string{"CNI_COMMAND=VERSION"}
	input, err := blocked.StdinPipe()
	n.check(err)
	n.Must(blocked.Start)

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var rounds atomic.Int64
	failed := make(chan error, 2)
	for i := range int32(cap(failed)) {
		p := n.newPod(fmt.Sprint("p", i)).publish("good", 8080+i)
		go func() {
			var err error
			for ; err == nil && ctx.Err() == nil; rounds.Add(1) {
				attached, addErr := n.trySetUp(context.WithoutCancel(ctx), p)
				if err = errors.Join(addErr, n.tryTearDown(p), n.status()); err == nil && attached[0].Name != "good" {
					err = fmt.Errorf("the pod landed on %q", attached[0].Name)
				}
			}
			failed <- err
		}()
	}
	unknown := n.newPod("unknown", "unknown")
	for _, disturb := range []func(){
		func() { n.write("00-empty.conflist", "") },
		func() { n.write("01-invalid.conf", "<html>") },
		func() { n.write("02-slow.conflist", good[:len(good)/2]) },
		install,
		func() { n.write("10-good.conflist", "") },
		func() { n.write("10-good.conflist", good[:len(good)/2]) },
		install,
		func() { n.write("10-good.conflist", good) },
	} {
		disturb()
		n.failSetUp(unknown, "failed to find") // This reloads, so that each state is seen.
		target := rounds.Load() + 4
		nettest.Eventually(t, "more pods", func() bool { return rounds.Load() >= target || len(failed) > 0 })
	}
	stop()
	n.check(errors.Join(<-failed, <-failed))
	_, err = input.Write([]byte(`{"cniVersion": "1.1.0"}`))
	n.check(errors.Join(err, input.Close(), blocked.Wait()))
	wantClean()
}
