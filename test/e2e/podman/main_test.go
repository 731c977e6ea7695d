//go:build e2e

// Package podman runs conda-forge's Podman 5 and netavark with Cleat as their driver.
package podman

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// prefixVariable names Podman's directory once it is installed, and this program is confined.
const prefixVariable = "CLEAT_TEST_PODMAN"

var prefix = os.Getenv(prefixVariable)

func TestMain(m *testing.M) {
	flag.Duration("patience", 0, "accepted and unused, since make e2e gives all its packages the same arguments")
	if prefix != "" {
		os.Exit(nettest.MainWithAgent(m.Run))
	}
	dir, err := install()
	if err == nil {
		// In a PID namespace no conmon or container outlives the tests. The shell stays as PID 1 to reap orphans.
		unshare := []string{"unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", `"$@"; exit`, "init"}
		err = syscall.Exec("/usr/bin/unshare", slices.Concat(unshare, os.Args), append(os.Environ(), prefixVariable+"="+dir))
	}
	fmt.Fprintln(os.Stderr, "prepare Podman 5:", err)
	os.Exit(1)
}

// install puts Podman beside the test bed's Kubernetes, unless it is there.
func install() (dir string, err error) {
	cache, _ := os.UserCacheDir()
	dir, err = filepath.Abs(cmp.Or(os.Getenv("BED_PODMAN"), filepath.Join(cmp.Or(cache, "/root/.cache"), "cni-bed/podman")))
	if _, missing := os.Stat(filepath.Join(dir, "lib/podman/netavark")); err != nil || missing == nil {
		return dir, err
	}
	out, err := exec.Command("micromamba", "create", "-q", "-y", "-p", dir, "--override-channels", "-c", "conda-forge", "podman=5", "netavark").CombinedOutput()
	if errors.Is(err, exec.ErrNotFound) {
		return "", fmt.Errorf("%s lacks bin/podman and lib/podman/netavark; install micromamba, or name such a directory in BED_PODMAN", dir)
	} else if err != nil {
		return "", fmt.Errorf("micromamba: %w: %s", err, out)
	}
	return dir, nil
}
