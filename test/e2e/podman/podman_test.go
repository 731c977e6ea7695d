//go:build e2e

package podman

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The ulimits and the limit on processes may be more than the machine can grant.
// This build reads the file only when told to, and would keep its networks beside its programs.
const containersConf = `
[containers]
default_ulimits = []
pids_limit = 0
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
helper_binaries_dir = ["%[1]s/lib/podman"]
conmon_path = ["%[1]s/bin/conmon"]
runtime = "%[1]s/bin/runc"
[network]
network_backend = "netavark"
network_config_dir = "/etc/containers/networks"
`

// host is a throw-away machine with no CNI plugins in use.
type host struct {
	*nettest.Host
	t       *testing.T
	outside *nettest.Container
}

func newHost(t *testing.T) *host {
	t.Parallel()
	h := &host{Host: nettest.NewHost(t, nettest.Plugins), t: t}
	h.PrivateEtc()
	h.Sh(`mkdir -p /etc/containers /run/libexec
		for dir in /etc/containers /dev/shm; do mount -t tmpfs tmpfs $dir; done
		mkdir /run/libexec/upper /run/libexec/work
		mount -t overlay -o lowerdir=/usr/libexec,upperdir=/run/libexec/upper,workdir=/run/libexec/work overlay /usr/libexec
		chmod 755 /var/lib; umask 022; mkdir /var/lib/rootfs; cd /var/lib/rootfs
		mkdir bin dev etc proc run sys; cp /bin/busybox bin`)
	h.Cleat("install --netavark-dir /usr/libexec/netavark")
	h.Must(func() error {
		return os.WriteFile("/etc/containers/containers.conf", fmt.Appendf(nil, containersConf, prefix), 0o644)
	})
	h.outside = h.Uplink()
	h.outside.Serve("outside", 80)
	t.Cleanup(func() {
		if _, _ = h.try("rm -f -t 0 --all"); t.Failed() {
			t.Log(h.Cleat("events"))
		}
	})
	return h
}

func (h *host) try(args string) (string, error) {
	return h.Try("CONTAINERS_CONF=/etc/containers/containers.conf " + prefix + "/bin/podman --storage-driver vfs " + args)
}

func (h *host) podman(format string, args ...any) string {
	h.t.Helper()
	out, err := h.try(fmt.Sprintf(format, args...))
	if err != nil {
		h.t.Fatal(err)
	}
	return out
}

// run starts a server that answers on port 80 with the container's name. It returns a command's prefix that enters its network.
func (h *host) run(name, flags string) (enter string) {
	h.t.Helper()
	// The default parent cgroup would stay on the machine.
	h.podman("run -d --name %s --cgroups no-conmon --cgroup-parent . --pidfile /run/%[1]s.pid %s --rootfs /var/lib/rootfs "+
		"/bin/busybox nc -ll -p 80 -e /bin/busybox echo -n %[1]s", name, flags)
	enter = "nsenter -n -t " + h.Sh("cat /run/%s.pid", name)
	nettest.Eventually(h.t, name+" to listen", func() bool { return h.Sh("%s ss -Hltn sport = 80", enter) != "" })
	return enter
}

func (h *host) want(what, got, want string) {
	h.t.Helper()
	if got != want {
		h.t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func (h *host) wantNothingLeft() {
	h.t.Helper()
	h.want("what is left", h.Sh(`ip -brief link | sed '/^lo /d; /^uplink@/d'; nft list tables | grep cleat || true
		find /var/lib/cni/cleat/attachments /var/lib/cni/cleat/claims /var/lib/cni/networks ! -type d ! -name lock ! -name 'last_reserved_ip*'`), "")
}

func TestDualStackNetwork(t *testing.T) {
	h := newHost(t)
	const mac = "02:00:00:00:00:77"
	if _, err := h.try("network create -d cleat -o vlan=5 bad"); err == nil || !strings.Contains(err.Error(), `"vlan" is not supported`) {
		t.Errorf("got %v, want the driver's refusal", err)
	}
	h.podman("network create -d cleat --subnet 10.5.0.0/24 --gateway 10.5.0.254 --subnet fd00:5::/64 --route 10.9.0.0/16,10.5.0.9 " +
		"-o mtu=1400 -o masquerade_exempt=198.51.100.0/24,203.0.113.1 web")
	enter := h.run("c1", "--network web:ip=10.5.0.77,mac="+mac+" -p 9000-9099:30-129 -p 127.0.0.1:8080:80")
	for host, outside := range map[string]string{nettest.HostV4: nettest.OutsideV4, nettest.HostV6: nettest.OutsideV6} {
		h.outside.Reaches("c1", host, 9050)
		h.want("masquerade", h.Sh("%s busybox nc -w 10 %s 80", enter, outside), "outside "+host)
	}
	h.Reaches("c1", "127.0.0.1", 8080)
	h.outside.Sh("ip addr add 198.51.100.1 dev eth0; ip route add 10.5.0.0/24 via %s", nettest.HostV4)
	h.want("an exempt destination", h.Sh("%s busybox nc -w 10 198.51.100.1 80", enter), "outside 10.5.0.77")
	h.want("the route", h.Sh("%s ip route show 10.9.0.0/16", enter), "10.9.0.0/16 via 10.5.0.9 dev eth0 metric 100")
	h.want("the MTU", h.Sh("%s ip link show eth0 | grep -o 'mtu [0-9]*'", enter), "mtu 1400")
	h.want("podman inspect", h.podman("inspect -f '{{with .NetworkSettings.Networks.web}}{{.IPAddress}} {{.Gateway}} {{.MacAddress}}{{end}}' c1"), "10.5.0.77 10.5.0.254 "+mac)
	h.want("cleat ps", fmt.Sprint(h.States()), fmt.Sprintf("map[%s:alive]", h.podman("inspect -f {{.Id}} c1")))

	h.podman("rm -f -t 0 c1")
	h.podman("network rm web")
	h.wantNothingLeft()
	h.Cleat("uninstall --bin-dir /usr/libexec/netavark")
	h.want("after uninstall", h.Sh("find /usr/libexec/netavark /var/lib/cni ! -type d"), "")
}

func TestTwoNetworks(t *testing.T) {
	h := newHost(t)
	h.podman("network create -d cleat --ipv6 front")
	h.podman("network create -d cleat --internal back")
	enter := h.run("c1", "--network back --network front:allowed_sources="+nettest.OutsideV4+" -p 8080:80")
	h.outside.Reaches("c1", nettest.HostV4, 8080)
	h.CannotReach("127.0.0.1", 8080)
	h.want("the way out", h.Sh("%s busybox nc -w 10 %s 80", enter, nettest.OutsideV6), "outside "+nettest.HostV6)

	h.podman("network disconnect front c1")
	h.want("default routes", h.Sh("%[1]s ip route show default; %[1]s ip -6 route show default", enter), "")
	h.podman("network connect front c1")
	h.Reaches("c1", "127.0.0.1", 8080)
	h.podman("rm -f -t 0 c1")
	h.wantNothingLeft()
}

func TestPortPassesOnWithNoTeardown(t *testing.T) {
	h := newHost(t)
	h.podman("network create -d cleat web")
	h.run("dead", "--network web -p 8080-8089:80-89")
	h.outside.Reaches("dead", nettest.HostV4, 8080)
	// With conmon gone first, nothing starts Podman's clean-up.
	facts := strings.Fields(h.podman("inspect -f '{{.State.ConmonPid}} {{.State.Pid}} {{.NetworkSettings.SandboxKey}} {{.Id}}' dead"))
	h.Sh("kill -9 %s; kill -9 %s; umount -l %s", facts[0], facts[1], facts[2])
	nettest.Eventually(t, "the end of the namespace", func() bool { return h.States()[facts[3]] == "dead" })

	h.run("heir", "--network web -p 8080:80")
	h.outside.Reaches("heir", nettest.HostV4, 8080)
	if reaped := h.Events("reap"); len(reaped) != 1 || reaped[0].ContainerID != facts[3] {
		t.Errorf("the reaper's events are %+v, want one for the dead container", reaped)
	}
	h.podman("rm -f -t 0 dead")
	h.outside.Reaches("heir", nettest.HostV4, 8080)
	h.podman("rm -f -t 0 heir")
	h.wantNothingLeft()
}
