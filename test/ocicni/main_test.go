// Package ocicni_test drives the library and ocicnitool against the real kernel,
// with Cleat's plugins and Debian's.
package ocicni_test

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const pluginsVariable = "CLEAT_TEST_PLUGINS"

// TestMain runs the tests in a throw-away host. Each makes a host of its own for
// its calls; this one is for the watcher, whose goroutine can run on any thread.
func TestMain(m *testing.M) {
	if nettest.Plugins = os.Getenv(pluginsVariable); nettest.Plugins != "" {
		os.Exit(m.Run())
	}
	os.Exit(nettest.Main(func() int {
		var program nettest.Program
		defer program.Close()
		h := nettest.NewHost(&program, nettest.Plugins)
		h.PrivateEtc()
		h.Sh("mkdir -p /etc/cni; mount -t tmpfs tmpfs /etc/cni; mount -t tmpfs tmpfs /opt")
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env = append(os.Environ(), pluginsVariable+"="+nettest.Plugins, "PATH=/usr/sbin:/usr/bin:/sbin:/bin")
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := h.Do(cmd.Run); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	}))
}
