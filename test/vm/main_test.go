//go:build vm

package vm

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// atBoot are the modules that the guest itself needs.
var atBoot []string

// No test here is parallel: all namespaces share the modules.
func TestMain(m *testing.M) {
	if os.Getenv("CLEAT_TEST_GUEST") == "" {
		fmt.Fprintln(os.Stderr, "these tests unload kernel modules: run them with `make test-vm`")
		os.Exit(1)
	}
	atBoot = loaded()
	os.Exit(nettest.MainWithAgent(m.Run))
}

// loaded lists the modules that have come since boot, each before those that it needs.
func loaded() (modules []string) {
	text, err := os.ReadFile("/proc/modules")
	if err != nil {
		panic(err)
	}
	for line := range strings.Lines(string(text)) {
		if name := strings.Fields(line)[0]; !slices.Contains(atBoot, name) {
			modules = append(modules, name)
		}
	}
	return modules
}

// unload removes modules, with those that need them. It waits for earlier tests' namespaces to let go.
func unload(t *testing.T, modules ...string) {
	t.Helper()
	// One that an earlier DEL has started would load its modules again.
	nettest.Eventually(t, "the end of "+firewall.CleanerName, func() bool { return exec.Command("pgrep", "-f", "^"+firewall.CleanerName).Run() != nil })
	var remove func(module string)
	remove = func(module string) {
		holders, _ := os.ReadDir("/sys/module/" + module + "/holders")
		for _, holder := range holders {
			remove(holder.Name())
		}
		_ = unix.DeleteModule(module, unix.O_NONBLOCK)
	}
	nettest.Eventually(t, fmt.Sprint("the kernel to let go of ", modules), func() bool {
		for _, module := range modules {
			remove(module)
		}
		return !slices.ContainsFunc(loaded(), func(module string) bool { return slices.Contains(modules, module) })
	})
}

// blacklist keeps a module out of the kernel, until the test ends or calls allow.
func blacklist(t *testing.T, module string) (allow func()) {
	t.Helper()
	if out, err := exec.Command("modinfo", "-n", module).CombinedOutput(); err != nil || !strings.Contains(string(out), ".ko") {
		t.Fatalf("%s is not a module: %s", module, out)
	}
	path := "/etc/modprobe.d/" + module + ".conf"
	if err := os.WriteFile(path, fmt.Appendf(nil, "blacklist %[1]s\ninstall %[1]s /bin/false\n", module), 0o644); err != nil {
		t.Fatal(err)
	}
	allow = func() { _ = os.Remove(path) }
	t.Cleanup(allow)
	unload(t, module)
	return allow
}
