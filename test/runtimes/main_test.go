// Package runtimes runs Debian's containerd and Podman on Cleat's plugins alone.
package runtimes

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const confined = "CLEAT_TEST_CONFINED"

func TestMain(m *testing.M) {
	if os.Getenv(confined) == "" {
		fmt.Fprintln(os.Stderr, "make a PID namespace:", confine())
		os.Exit(1)
	}
	os.Exit(nettest.Main(m.Run))
}

// confine starts this program again in a PID namespace, so that no shim, conmon
// or container outlives it, however it ends. The shell stays as PID 1 to reap
// orphans, under a name that lets DEL use link deleters as on a real host. It returns only on failure.
func confine() error {
	unshare := []string{"unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", `printf init >/proc/self/comm; "$@"; exit`, "init"}
	return syscall.Exec("/usr/bin/unshare", slices.Concat(unshare, os.Args), append(os.Environ(), confined+"=1"))
}
