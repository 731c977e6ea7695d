//go:build e2e

// Package podman runs conda-forge's Podman 5 and netavark with Cleat as their driver.
package podman

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// confinedVariable is set once this program runs in a PID namespace of its own.
const confinedVariable = "CLEAT_TEST_CONFINED"

// prefix is the directory into which `make e2e` has installed Podman.
var prefix = os.Getenv("BED_PODMAN")

func TestMain(m *testing.M) {
	flag.Duration("wait", 0, "accepted and unused, since make e2e gives all its packages the same arguments")
	if prefix == "" {
		fmt.Fprintln(os.Stderr, "BED_PODMAN must name the directory of Podman 5; `make e2e` installs it and sets that")
		os.Exit(1)
	} else if os.Getenv(confinedVariable) != "" {
		os.Exit(nettest.MainWithAgent(m.Run))
	}
	// In a PID namespace no conmon or container outlives the tests. The shell stays as PID 1 to reap orphans.
	unshare := []string{"unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", `"$@"; exit`, "init"}
	err := syscall.Exec("/usr/bin/unshare", slices.Concat(unshare, os.Args), append(os.Environ(), confinedVariable+"=1"))
	fmt.Fprintln(os.Stderr, "enter a PID namespace:", err)
	os.Exit(1)
}
