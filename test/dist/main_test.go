// Package dist tests Cleat as people get it: from a clone, a tarball or a package, and as a library.
package dist

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var (
	// clone is a fresh clone in which `make build` has run.
	clone string
	// version is what its programs must say after their names.
	version string
)

func TestMain(m *testing.M) {
	var program nettest.Program
	dir := program.TempDir()
	clone = filepath.Join(dir, "clone")
	// The origin's one commit holds the checkout as it is now, without what git ignores.
	commit := sh(&program, "../..", `origin=%s/origin.git
		git init -q --bare $origin
		git --git-dir=$origin --work-tree=. add --all
		git --git-dir=$origin --work-tree=. -c user.name=Test -c user.email=test@cleat.invalid commit -q -m test
		git --git-dir=$origin rev-parse HEAD
		git clone -q file://$origin %s`, dir, clone)
	version = fmt.Sprintf("version %s (commit %.12s)", release.Version, commit)
	sh(&program, clone, "make build")
	status := m.Run()
	program.Close()
	os.Exit(status)
}

// sh runs a script on this machine, with Go's caches at hand, and returns its output.
func sh(t nettest.TB, dir, format string, args ...any) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command("/bin/sh", "-ec", fmt.Sprintf(format, args...))
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GIT_CONFIG_GLOBAL=/dev/null", "MAKEFLAGS=")
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd.Args[2], err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// pack returns the one file that the clone's script makes in a format.
func pack(t *testing.T, format string) string {
	t.Helper()
	return sh(t, clone, "scripts/pack.sh %s $(go env GOARCH) bin %s; ls %[2]s/*", format, t.TempDir())
}

var packedDeb sync.Once

// debPackage packs once for all tests, as that takes seconds.
func debPackage(t *testing.T) string {
	t.Helper()
	dir := filepath.Join(filepath.Dir(clone), "deb")
	packedDeb.Do(func() { sh(t, clone, "mkdir %s; scripts/pack.sh deb $(go env GOARCH) bin %[1]s", dir) })
	return sh(t, clone, "ls %s/*.deb", dir)
}

// newHost boots a host with an empty /opt.
func newHost(t *testing.T, binDir string) *nettest.Host {
	t.Helper()
	h := nettest.NewHost(t, binDir)
	h.Sh("mount -t tmpfs tmpfs /opt")
	return h
}

const network = `{"cniVersion": "1.0.0", "name": "web", "plugins": [
	{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/24"}},
	{"type": "portmap", "capabilities": {"portMappings": true}}]}`

// serve attaches a container with the host's plugins, and with the clone out of sight.
// It returns a check of the container's traffic, which has passed once, and its call.
func serve(t *testing.T, h *nettest.Host) (check func(), call nettest.Call) {
	t.Helper()
	h.Sh("mount -t tmpfs tmpfs %s", clone)
	outside, c := h.Uplink(), h.NewContainer("c1")
	call = c.Call().Publish(8080)
	h.Add(network, call)
	outside.Serve("outside", 80)
	c.Serve("c1", 80)
	check = func() {
		t.Helper()
		outside.Reaches("c1", nettest.HostV4, 8080)
		expect.Equal(t, "the container's address as seen outside", c.Reaches("outside", nettest.OutsideV4, 80), nettest.HostV4)
	}
	check()
	return check, call
}

// cycle attaches a container, sends traffic both ways, and detaches it.
func cycle(t *testing.T, h *nettest.Host) {
	t.Helper()
	_, call := serve(t, h)
	h.Del(network, call)
	expect.Equal(t, "attachments after DEL", h.Cleat("ps --json"), "[]")
}

func wantVersions(t *testing.T, h *nettest.Host, dir string) {
	t.Helper()
	for _, name := range []string{"cleat", "cleatd"} {
		expect.Equal(t, name+" --version", h.Sh("%s/%s --version", dir, name), name+" "+version)
	}
}
