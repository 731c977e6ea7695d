package runtimes

import (
	"bytes"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const bridgeNetwork = `{"cniVersion": "1.0.0", "name": "web", "plugins": [{"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.89.0.0/24"}}]}`

// removals are the ways to a DEL. Each starts one container, and returns what ends it.
var removals = map[string]func(t *testing.T) (h *host, remove func()){
	"ctr": func(t *testing.T) (*host, func()) {
		c := newContainerd(t, bridgeNetwork)
		stop := c.run("c1", "first")
		// ctr pins no namespace, so the kernel would take the link away before DEL could.
		c.Sh(`ip netns attach c1 $(ctr task ls | awk '$1 == "c1" {print $2}')`)
		return c.host, stop
	},
	"containerd": func(t *testing.T) (*host, func()) {
		c := newCRI(t, bridgeNetwork)
		return c.host, c.run("c1")
	},
	"podman": func(t *testing.T) (*host, func()) {
		p := podmanOnBridge(t, "")
		return p.host, func() { p.remove("c1") }
	},
	// When a container ends by itself, the DEL runs below conmon, which adopts orphans.
	"conmon": func(t *testing.T) (*host, func()) {
		p := podmanOnBridge(t, "--rm")
		return p.host, func() {
			p.Sh("kill -KILL %s", p.do("inspect -f {{.State.Pid}} c1"))
			nettest.Eventually(t, "conmon's end", func() bool { return p.Sh(`ps -eo stat=,comm= | awk '$1 !~ /^Z/ && $2 == "conmon"'`) == "" })
		}
	},
}

func podmanOnBridge(t *testing.T, flags string) podman {
	t.Helper()
	p := newPodman(t)
	p.writeFile("/etc/cni/net.d/web.conflist", bridgeNetwork)
	p.run("c1", "--network web "+flags)
	return p
}

func TestAsyncLinkDeletionsLeaveNoZombie(t *testing.T) {
	for name, start := range removals {
		t.Run(name, func(t *testing.T) {
			h, remove := start(t)
			h.account()
			remove()
			h.holdsOnly()
			nettest.Eventually(t, "a courier's end", func() bool { return h.linkDeleters() > 0 })
			nettest.Eventually(t, "the child to be reaped", func() bool { return h.plugins() == "" })
			h.same("couriers", 1, h.linkDeleters())
		})
	}
}

// A runtime may be its container's first process, and wait only for its own children. This program is such a one.
func TestDELWaitsWhereOrphansAreNotReaped(t *testing.T) {
	if os.Getpid() != 1 {
		again := exec.Command("unshare", "--pid", "--kill-child", "--mount-proc", os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		again.Env = append(os.Environ(), "CLEAT_TEST_PROGRAMS="+filepath.Dir(nettest.Plugins))
		if out, err := again.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")) {
			t.Fatalf("as the first process: %v\n%s", err, out)
		}
		return
	}
	for name, start := range removals {
		t.Run(name, func(t *testing.T) {
			h, remove := start(t)
			orphan := h.Sh("sleep 600 >/dev/null 2>&1 & echo $!")
			h.Sh("kill %s", orphan)
			h.account()
			remove()
			h.holdsOnly()
			h.same("the plugins' processes", "", h.plugins())
			h.same("couriers", 0, h.linkDeleters())
			h.same("the state of another orphan", "Z", h.Sh("ps -o state= -p %s", orphan))
		})
	}
}

// The /proc of an outer namespace shows an init that would never get the link deleter.
func TestDELWaitsWhereProcIsAnotherNamespaces(t *testing.T) {
	h := newHost(t)
	call := h.NewContainer("c1").Call()
	h.Add(bridgeNetwork, call)
	h.account()
	del := h.Command("bridge", "DEL", []byte(`{"cniVersion": "1.0.0", "name": "web", "type": "bridge"}`), call)
	del.Path, del.Args = "/usr/bin/unshare", []string{"unshare", "--pid", "--fork", "sh", "-c", `"$0"; exit`, del.Path}
	h.Must(del.Run)
	h.holdsOnly()
	h.same("couriers", 0, h.linkDeleters())
}

const accounts = "/run/accounts"

// account has the kernel write a record of each process that ends in the tests' PID namespace.
// Unlike a tracer, that changes nobody's parent.
func (h *host) account() {
	h.t.Helper()
	h.writeFile(accounts, "")
	h.Must(func() error { return unix.Acct(accounts) })
	h.t.Cleanup(func() { _, _, _ = unix.Syscall(unix.SYS_ACCT, 0, 0, 0) })
}

// linkDeleters counts the children of the bridge plugin that have ended without starting a program.
func (h *host) linkDeleters() (count int) {
	h.t.Helper()
	var data []byte
	h.Must(func() (err error) {
		data, err = os.ReadFile(accounts)
		return err
	})
	const forkedOnly = 1
	var record struct { // struct acct_v3
		Flags, Version uint8
		_              [46]byte
		Name           [16]byte
	}
	plugins := 0
	for records := bytes.NewReader(data); binary.Read(records, binary.NativeEndian, &record) == nil; {
		if strings.TrimRight(string(record.Name[:]), "\x00") == "bridge" {
			plugins++
			count += int(record.Flags & forkedOnly)
		}
	}
	if plugins == count {
		h.t.Fatalf("the kernel's accounts, of version %d, do not show the plugin itself", record.Version)
	}
	return count
}

// plugins lists the processes of the bridge plugin, zombies included.
func (h *host) plugins() string {
	h.t.Helper()
	return h.Sh(`ps -eo comm=,pid=,ppid=,stat= | awk '$1 == "bridge"'`)
}
