package nettest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

const systemPath = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"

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
	h.Sh(`mkdir /run/etc /run/etc/upper /run/etc/work
		mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc`)
}

// Cleat runs one of the operator's commands and returns its output.
func (h *Host) Cleat(args string) string {
	h.t.Helper()
	return h.Sh("%s %s %s", strings.Join(h.Env, " "), filepath.Join(h.BinDir, "cleat"), args)
}

func raiseLoopback() error {
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}})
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
	const raise = `echo 0 >/proc/sys/net/ipv6/conf/%[1]s/accept_dad
		ip -batch - <<-EOF
		addr add %[2]s/24 dev %[1]s
		addr add %[3]s/64 dev %[1]s nodad
		link set lo up
		link set %[1]s up
		%[4]s
		EOF`
	h.Sh("ip link add uplink type veth peer name eth0 netns outside\n"+raise, "uplink", HostV4, HostV6,
		"route add default via "+OutsideV4+"\nroute add default via "+OutsideV6)
	outside.Sh(raise, "eth0", OutsideV4, OutsideV6, "")
	Eventually(h.t, "the uplink", func() bool { return h.hasLinkLocal() && outside.hasLinkLocal() })
	return outside
}

// hasLinkLocal reports whether an IPv6 link-local address is ready for use. It is polled, so it starts no program.
func (n *Namespace) hasLinkLocal() (ready bool) {
	_ = n.Do(func() error {
		addresses, err := netlink.AddrList(nil, netlink.FAMILY_V6)
		ready = slices.ContainsFunc(addresses, func(a netlink.Addr) bool { return a.IP.IsLinkLocalUnicast() && a.Flags&unix.IFA_F_TENTATIVE == 0 })
		return err
	})
	return ready
}
