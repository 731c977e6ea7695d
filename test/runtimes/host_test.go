package runtimes

import (
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// rootfs is every container's file system: busybox and no more.
	rootfs = "/var/lib/rootfs"
	// server is a container's command. With a name after it, it answers on
	// port 80 as a server made by nettest's Serve does.
	server = "/bin/busybox nc -ll -p 80 -e /bin/busybox echo -n"
	// hostPort is the port that the tests publish.
	hostPort = 18080
)

// host is a throw-away machine whose only plugins are Cleat's.
type host struct {
	*nettest.Host
	t       *testing.T
	outside *nettest.Container
	// enter is the command that leads to where the runtime calls its plugins,
	// if that is not the host itself.
	enter string
	// seen holds every address that an attachment has had.
	seen []string
}

func newHost(t *testing.T) *host {
	t.Helper()
	h := &host{Host: nettest.NewHost(t, nettest.Plugins), t: t}
	h.PrivateEtc()
	h.Sh(`mkdir -p /etc/cni
		for dir in /etc/cni /opt /dev/shm; do mount -t tmpfs tmpfs $dir; done
		[ ! -d /usr/lib/cni ] || mount -t tmpfs tmpfs /usr/lib/cni
		mkdir -p /etc/cni/net.d /opt/cni/bin
		mount --bind %s /opt/cni/bin`, nettest.Plugins)
	h.Sh(`chmod 755 /var/lib; umask 022; mkdir %[1]s; cd %[1]s
		mkdir bin dev etc proc run sys; cp /bin/busybox bin`, rootfs)
	h.outside = h.Uplink()
	t.Cleanup(func() {
		if t.Failed() {
			events, err := h.Try(h.enter + " /opt/cni/bin/cleat events")
			t.Logf("cleat events (error: %v):\n%s", err, events)
		}
	})
	return h
}

func (h *host) writeFile(path, text string) {
	h.t.Helper()
	h.Must(func() error { return os.WriteFile(path, []byte(text), 0o644) })
}

// awaitServer waits for a container to listen, so that the very first
// connection to it can be required to work.
func (h *host) awaitServer(pid string) {
	h.t.Helper()
	nettest.Eventually(h.t, "the container's server", func() bool {
		return h.Sh("nsenter -t %s -n ss -Hltn sport = 80", pid) != ""
	})
}
