package nettest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

const (
	systemDirs = "/usr/sbin:/usr/bin:/sbin:/bin"
	systemPath = "PATH=" + systemDirs
)

// Host is a machine with its own network, /run and /var/lib.
type Host struct {
	*Namespace
	// BinDir holds the plugins that the host's calls run.
	BinDir string
	// Disk is the host's /var/lib as seen from outside. It survives Reboot.
	Disk string
	// Env is added to the environment of every plugin call.
	Env []string

	containers []*Container
}

// NewHost boots a host that runs the plugins in binDir.
func NewHost(t TB, binDir string) *Host {
	t.Helper()
	h := &Host{Namespace: &Namespace{t: t}, BinDir: binDir, Disk: t.TempDir()}
	h.boot()
	t.Cleanup(h.halt)
	return h
}

// Reboot ends the host's daemons, and every container with no DEL. It keeps only the disk.
func (h *Host) Reboot() {
	h.t.Helper()
	for daemon := range h.daemons.Range {
		daemon.(*Daemon).Kill()
	}
	// A plugin's child that is still at work would make the old host look alive beside the new one.
	var old kernel.Identity
	h.Must(func() (err error) { old, err = kernel.OwnIdentity(); return err })
	for deadline := time.Now().Add(Scaled(5 * time.Second)); old.HasProcess() && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	h.halt()
	h.boot()
}

func (h *Host) boot() {
	h.t.Helper()
	err := onScratchThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make namespaces (this needs root): %w", err)
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return fmt.Errorf("make mounts private: %w", err)
		}
		if err := unix.Mount(h.Disk, "/var/lib", "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mount /var/lib: %w", err)
		}
		if err := unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"); err != nil {
			return fmt.Errorf("mount /run: %w", err)
		}
		if h.mnt, err = os.Open("/proc/thread-self/ns/mnt"); err != nil {
			return err
		}
		if h.net, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return err
		}
		// A new namespace inherits the machine's IPv4 settings.
		return errors.Join(os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("0"), 0), raiseLoopback())
	})
	if err != nil {
		h.t.Fatalf("boot a host: %v", err)
	}
}

func (h *Host) halt() {
	for _, c := range h.containers {
		c.close()
	}
	h.containers = nil
	h.close()
	_ = h.mnt.Close()
}

// PrivateEtc lets the test change /etc on this host alone, until it reboots.
func (h *Host) PrivateEtc() {
	h.t.Helper()
	h.Must(func() error {
		return errors.Join(os.MkdirAll("/run/etc/upper", 0o755), os.Mkdir("/run/etc/work", 0o755),
			unix.Mount("overlay", "/etc", "overlay", 0, "lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work"))
	})
}

// Cleat runs one of the operator's commands and returns its output.
func (h *Host) Cleat(args string) string {
	h.t.Helper()
	return h.Sh("%s %s %s", strings.Join(h.Env, " "), filepath.Join(h.BinDir, "cleat"), args)
}

// Container is a network namespace with no process, pinned as runtimes pin them.
type Container struct {
	*Namespace
	ID   string
	Path string
}

// NewContainer makes an empty namespace at /run/netns/ID.
func (h *Host) NewContainer(id string) *Container {
	h.t.Helper()
	c := &Container{Namespace: &Namespace{t: h.t, mnt: h.mnt}, ID: id, Path: "/run/netns/" + id}
	h.Must(func() (err error) {
		if err := os.MkdirAll(filepath.Dir(c.Path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(c.Path, nil, 0o600); err != nil {
			return err
		}
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make namespace %s: %w", id, err)
		}
		if c.net, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return err
		}
		return unix.Mount("/proc/thread-self/ns/net", c.Path, "", unix.MS_BIND, "")
	})
	h.containers = append(h.containers, c)
	return c
}

// Unpin removes the container's path. The namespace lives on.
func (c *Container) Unpin() {
	c.t.Helper()
	c.Must(func() error {
		if err := unix.Unmount(c.Path, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmount %s: %w", c.Path, err)
		}
		return os.Remove(c.Path)
	})
}

// Release lets go of an unpinned namespace. The kernel ends it a moment later.
func (c *Container) Release() { c.close() }

// Destroy ends the container as a crashed runtime would, with no DEL.
func (c *Container) Destroy() {
	c.t.Helper()
	c.Unpin()
	c.Release()
}

// The addresses on the link that Uplink makes.
const (
	HostV4    = "192.0.2.1"
	HostV6    = "2001:db8::1"
	OutsideV4 = "192.0.2.2"
	OutsideV6 = "2001:db8::2"
)

// Uplink joins the host, by its link "uplink", to a machine outside, which it
// returns. That machine is the host's default gateway and has no route to
// containers, so it answers only what was masqueraded.
func (h *Host) Uplink() *Container {
	h.t.Helper()
	outside := h.NewContainer("outside")
	h.Must(func() error {
		_, err := addVeth("uplink", outside.Namespace)
		return cmp.Or(err, configureLink("uplink", HostV4, HostV6, OutsideV4, OutsideV6))
	})
	outside.Must(func() error { return errors.Join(raiseLoopback(), configureLink("eth0", OutsideV4, OutsideV6)) })
	for _, end := range []*Namespace{h.Namespace, outside.Namespace} {
		end.await("a link-local address on the uplink", func() bool { return hasLinkLocal(nil) })
	}
	return outside
}
