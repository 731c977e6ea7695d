package runtimes

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestRootlessPodman(t *testing.T) {
	p := newRootlessPodman(t)
	if _, err := p.Try(asUser + "test -w /dev/net/tun"); err != nil {
		t.Skipf("slirp4netns cannot start, as users may not open /dev/net/tun: %s", p.Sh("ls -l /dev/net/tun 2>&1 || true"))
	}
	publishAndRemove(p)

	p.outside.Serve("outside", 80)
	p.same("masquerade", "outside "+nettest.HostV4, p.fetch("neighbour", nettest.OutsideV4, 80))
}

// slirp4netns carries only outbound traffic. With a stand-in that does nothing,
// all the rest can be tested on a machine that keeps /dev/net/tun for root.
func TestRootlessPodmanWithoutSlirp(t *testing.T) {
	p := newRootlessPodman(t)
	p.writeFile("/opt/no-slirp", `#!/bin/sh
		[ "$1" != --help ] || exec slirp4netns --help
		printf 1 >&3 # ready
		exec sleep infinity`)
	p.Sh(`chmod 755 /opt/no-slirp
		sed -i '/^\[engine\]/a network_cmd_path = "/opt/no-slirp"' /etc/containers/containers.conf`)
	publishAndRemove(p)
}

// Rootless Podman calls the plugins in namespaces that end with the user's last
// container. The neighbour stays, so that a leak would too.
func publishAndRemove(p podman) {
	p.do("network create web")
	neighbour := alive("web", p.run("neighbour", "--network web"), "10.89.0.2/24")
	id := p.run("c1", "--network web"+publish)
	p.outside.Reaches("c1", nettest.HostV4, hostPort)
	p.same("the neighbour's answer", "neighbour", p.fetch("c1", "10.89.0.2", 80))
	p.holdsOnly(neighbour, alive("web", id, "10.89.0.3/24").published())

	p.remove("c1")
	p.holdsOnly(neighbour)
	p.outside.CannotReach(nettest.HostV4, hostPort)
}

// The home is not under /var/lib, which Podman covers while it calls the plugins.
const asUser = "setpriv --reuid rootless --regid rootless --clear-groups " +
	"env HOME=/opt/home XDG_RUNTIME_DIR=/run/user/54321 "

func newRootlessPodman(t *testing.T) podman {
	t.Helper()
	h := newHost(t)
	h.Sh(`echo rootless:x:54321:54321::/opt/home:/bin/sh >>/etc/passwd
		echo rootless:x:54321: >>/etc/group
		echo rootless:500000:65536 | tee /etc/subuid >/etc/subgid
		install -d -m 700 -o rootless -g rootless /opt/home /run/user/54321
		chown -R rootless: %s`, rootfs)
	if _, err := h.Try(asUser + "unshare --map-root-user --net true"); err != nil {
		t.Skipf("this machine gives users no namespaces: %v", err)
	}
	h.enter = asUser + podmanCommand + " unshare --rootless-netns"
	return setUpPodman(h, asUser+podmanCommand)
}
