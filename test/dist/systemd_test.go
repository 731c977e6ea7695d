package dist

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// machine is a host whose init is the real systemd, and whose /etc and /usr are its own.
type machine struct {
	*nettest.Host
	t    *testing.T
	init string
}

// privateSystem gives a host its own /etc and /usr, with no package installed and only the units that the tests need.
const privateSystem = `for dir in etc usr; do
		mkdir -p /var/lib/.$dir/upper /var/lib/.$dir/work
		mount -t overlay -o lowerdir=/$dir,upperdir=/var/lib/.$dir/upper,workdir=/var/lib/.$dir/work overlay /$dir
	done
	mkdir -p /var/lib/dpkg /etc/cni/net.d
	cp /usr/lib/systemd/system/nftables.service /run
	rm -rf /usr/lib/cni /usr/sbin/policy-rc.d /etc/systemd/system /usr/lib/systemd/system /usr/lib/systemd/system-generators /etc/cni/net.d/*
	mkdir /etc/systemd/system /usr/lib/systemd/system
	mv /run/nftables.service /usr/lib/systemd/system
	for target in sysinit basic multi-user shutdown network-online; do echo '[Unit]' >/usr/lib/systemd/system/$target.target; done
	mount -t tmpfs tmpfs /var/log`

// runSystemd keeps systemd from all that is the whole machine's: devices, the kernel's settings and other cgroups.
const runSystemd = `echo $$ >%s/cgroup.procs
	exec unshare --mount --propagation slave --pid --fork --kill-child --cgroup --uts --ipc sh -ec '
		mount -t proc proc /proc
		mount --bind /proc/sys/net /proc/sys/net
		mount --rbind /proc/sys /proc/sys
		mount -o remount,bind,ro /proc/sys
		mount -t sysfs -o ro sysfs /sys
		mount -t cgroup2 cgroup2 /sys/fs/cgroup
		mkdir /run/dev; mount -t tmpfs tmpfs /run/dev
		cp -a /dev/null /dev/zero /dev/urandom /dev/random /run/dev; touch /run/dev/console
		mount --move /run/dev /dev
		export container=cleat-test
		exec setpriv --bounding-set -sys_boot,-sys_module,-sys_time,-mknod /usr/lib/systemd/systemd --unit=multi-user.target --log-target=console'`

func newMachine(t *testing.T) *machine {
	t.Helper()
	m := &machine{Host: newHost(t, "/opt/cni/bin"), t: t}
	m.Sh("%s", privateSystem)
	return m
}

func bootedMachine(t *testing.T) *machine {
	t.Helper()
	m := newMachine(t)
	// Containers that are made later must reach systemd's services.
	m.Sh("mkdir /run/netns /run/cgroup; mount --bind /run/netns /run/netns; mount --make-shared /run/netns; mount -t cgroup2 cgroup2 /run/cgroup")
	cgroup := fmt.Sprintf("/run/cgroup/cleat-test-%d-%s", os.Getpid(), t.Name())
	m.Sh("mkdir %s", cgroup)
	t.Cleanup(func() {
		nettest.Eventually(t, "the end of systemd's cgroups", func() bool {
			_, err := m.Try("find " + cgroup + " -depth -type d -exec rmdir {} +")
			return err == nil
		})
	})
	systemd := m.Start(nil, "/bin/sh", "-ec", fmt.Sprintf(runSystemd, cgroup))
	nettest.Eventually(t, "systemd", func() bool {
		if systemd.Ended() {
			t.Fatalf("systemd has ended:\n%s", systemd.Log())
		}
		m.init = m.Sh("pgrep -P %d || true", systemd.PID())
		state, _ := m.try("systemctl is-system-running")
		return state == "running"
	})
	return m
}

func (m *machine) try(script string) (string, error) {
	return m.Try(fmt.Sprintf("nsenter --target '%s' --mount --pid sh -e 2>&1 <<'END'\n%s\nEND", m.init, script))
}

// run runs a script as the machine's operator.
func (m *machine) run(format string, args ...any) string {
	m.t.Helper()
	out, err := m.try(fmt.Sprintf(format, args...))
	if err != nil {
		m.t.Fatalf("%v\n%s", err, out)
	}
	return out
}

func (m *machine) wantAgent(state string) {
	m.t.Helper()
	got := m.run("systemctl is-enabled cleatd 2>/dev/null || true; systemctl is-active cleatd || true")
	expect.Equal(m.t, "cleatd.service", strings.Join(strings.Fields(got), " "), state)
}

func (m *machine) agentPID() string { return m.run("systemctl show --value -p MainPID cleatd") }

// healsAfterReload uses the distribution's own unit, whose ruleset begins with a flush.
func (m *machine) healsAfterReload(check func()) {
	m.t.Helper()
	m.run("printf 'flush ruleset\\ntable inet filter {}\\n' >/etc/nftables.conf")
	for _, verb := range []string{"start", "reload"} {
		m.run("systemctl %s nftables", verb)
		nettest.Eventually(m.t, "the rules after "+verb, func() bool { return strings.Contains(m.Rules(), "8080") })
		check()
	}
}

func TestThePackageHealsByDefault(t *testing.T) {
	t.Parallel()
	deb, m := debPackage(t), bootedMachine(t)
	// The agent takes nothing from plugins that Cleat has not replaced.
	m.Sh(`mkdir -p /var/lib/cni/networks/web; printf 'gone\r\neth0' >/var/lib/cni/networks/web/10.89.0.9
		touch -d yesterday /var/lib/cni/networks/web/*; echo '%s' >/etc/cni/net.d/web.conflist`, network)
	before := m.Snapshot()
	m.run("dpkg --install %s", deb)
	m.wantAgent("enabled active")

	first := m.agentPID()
	m.run("dpkg --install %s", deb)
	if m.wantAgent("enabled active"); m.agentPID() == first {
		t.Error("an upgrade has left the old agent running")
	}
	m.Unchanged(before)

	expect.Contains(t, m.run("cleat install"), "Healing is on")
	m.Sh("test ! -e /etc/systemd/system/cleatd.service")
	check, call := serve(t, m.Host)
	m.healsAfterReload(check)

	m.run("systemctl disable --now cleatd; dpkg --install %s", deb)
	m.wantAgent("disabled inactive")
	expect.Contains(t, m.run("cleat doctor"), "healing is off", "cleat install")
	m.run("cleat install")
	m.wantAgent("enabled active")

	m.Del(network, call)
	expect.Contains(t, m.run("cleat uninstall"), "stop and disable cleatd.service")
	m.wantAgent("disabled inactive")
	m.run("dpkg --remove cleat; dpkg --install %s", deb)
	m.wantAgent("enabled active")
	m.run("dpkg --purge cleat")
	m.wantAgent("inactive")
	expect.Equal(t, "what is left of the units", m.Sh("find /etc/systemd/system /var/lib/systemd -name 'cleat*'"), "")

	m.run("echo 'CLEATD_ARGS=--etcd-endpoints=http://127.0.0.1:1' >/etc/default/cleatd; dpkg --install %s", deb)
	expect.Contains(t, m.run("cleat install"), "HEALING IS OFF", "left to you")
	m.wantAgent("disabled inactive")
}

func TestInstallSetsUpHealing(t *testing.T) {
	t.Parallel()
	m := bootedMachine(t)
	cleat := clone + "/bin/cleat"
	files := func() string {
		return m.Sh("find /etc/systemd/system /usr/local/libexec /opt -name '*cleat*' 2>/dev/null || true")
	}

	m.run("%s install --agent=false", cleat)
	m.wantAgent("inactive")
	m.run("mkdir /opt/alone; cp %s /opt/alone", cleat)
	expect.Contains(t, m.run("/opt/alone/cleat install; rm -r /opt/alone"), "HEALING IS OFF", "not beside it")
	m.run("systemctl mask cleatd")
	expect.Contains(t, m.run("%s install", cleat), "HEALING IS OFF", "masked")
	m.run("systemctl unmask cleatd; %s uninstall", cleat)

	for _, place := range [][2]string{{"--netavark-dir", "/opt/netavark"}, {"--bin-dir", "'/opt/100% cni'"}} {
		expect.Contains(t, m.run("%s install %s %s", cleat, place[0], place[1]), "Healing is on")
		m.wantAgent("enabled active")
		m.run("%s uninstall --bin-dir %s", cleat, place[1])
		m.wantAgent("inactive")
		expect.Equal(t, "what is left after "+place[0], files(), "")
	}

	m.run("%s install", cleat)
	first := m.agentPID()
	if m.run("%s install", cleat); m.agentPID() == first {
		t.Error("an upgrade has left the old agent running")
	}
	expect.Contains(t, m.run("%s install --netavark-dir /run/netavark; systemctl cat cleatd", cleat), `ExecStart="/opt/cni/bin/cleatd"`)
	check, call := serve(t, m.Host)
	m.healsAfterReload(check)

	if out, err := m.try("/opt/cni/bin/cleat uninstall"); err == nil || !strings.Contains(out, "still attached") {
		t.Errorf("uninstall beside a container: %v\n%s", err, out)
	}
	m.run("/opt/cni/bin/cleat uninstall --handover")
	m.wantAgent("enabled active")
	m.healsAfterReload(check)
	m.Del(network, call)
	m.run("/opt/cni/bin/cleat uninstall")
	m.wantAgent("inactive")
	expect.Equal(t, "what is left", files(), "")
	m.Sh("test ! -e /run/cleat -a ! -e /var/lib/cni/cleat")
}

// A second standalone agent ends at once, and systemd would start it again every second.
func TestInstallLeavesHealingToTheOperatorsAgent(t *testing.T) {
	t.Parallel()
	m := bootedMachine(t)
	cleat := clone + "/bin/cleat"
	m.run("systemd-run --unit=theirs --service-type=notify %sd --standalone", cleat)
	expect.Contains(t, m.run("%s install", cleat), "Healing is on: a cleatd is running")
	m.wantAgent("inactive")

	// The package starts its unit all the same, and stopping that does not stop the agent.
	m.run("dpkg --install %s", debPackage(t))
	if out, err := m.try("cleat uninstall"); err == nil || !strings.Contains(out, "stop it first") {
		t.Errorf("uninstall beside the operator's agent: %v\n%s", err, out)
	}
}

func TestInstallSaysThatHealingIsOff(t *testing.T) {
	t.Parallel()
	h := newHost(t, "/opt/cni/bin")
	expect.Contains(t, h.Sh("%s/bin/cleat install", clone), "HEALING IS OFF", "systemd is not running", "cleatd --standalone")
	h.Start(nil, "/opt/cni/bin/cleatd", "--standalone")
	nettest.Eventually(t, "install to see the agent", func() bool { return strings.Contains(h.Cleat("install"), "Healing is on") })
}

func TestHandoverKeepsTheOperatorsAgent(t *testing.T) {
	t.Parallel()
	h := newHost(t, "/opt/cni/bin")
	h.Sh("%s/bin/cleat install", clone)
	h.Start(nil, "/opt/cni/bin/cleatd", "--standalone")
	nettest.Eventually(t, "install to see the agent", func() bool { return strings.Contains(h.Cleat("install"), "Healing is on") })
	check, _ := serve(t, h)
	h.Cleat("uninstall --handover")
	h.Sh("nft flush ruleset")
	nettest.Eventually(t, "the rules after a flush", func() bool { return strings.Contains(h.Rules(), "8080") })
	check()
}
