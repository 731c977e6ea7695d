package dist

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// installPlugins installs or upgrades a package with plugins in /usr/lib/cni, each of which prints the package's version.
func (m *machine) installPlugins(version, names string) {
	m.t.Helper()
	m.Sh(`cd $(mktemp -d -p /run); mkdir -p tree/DEBIAN tree/usr/lib/cni; chmod 755 tree/DEBIAN
		printf 'Package: plugins\nVersion: %s\nArchitecture: all\nMaintainer: none\nDescription: plugins\n' >tree/DEBIAN/control
		for name in %s; do printf '#!/bin/sh\necho %[1]s\n' | install /dev/stdin tree/usr/lib/cni/$name; done
		dpkg-deb --build tree plugins.deb; dpkg --install plugins.deb`, version, names)
}

func TestReplacingSurvivesAnUpgradeOfThePackage(t *testing.T) {
	t.Parallel()
	for name, dir := range map[string]string{"its directory": "/usr/lib/cni", "a link to it": "/opt/cni/bin"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMachine(t)
			m.BinDir = dir
			m.installPlugins("1", "bridge portmap host-local sbr")
			m.Sh("mkdir /opt/cni; ln -s /usr/lib/cni /opt/cni/bin; dpkg-divert --local --no-rename --divert /opt/theirs --add /usr/lib/cni/vrf")
			theirs := m.Sh("dpkg-divert --list")
			expect.Contains(t, m.Sh("%s/bin/cleat install --replace --except sbr --bin-dir %s", clone, dir), "dpkg-divert")

			m.installPlugins("2", "bridge portmap host-local sbr tap")
			expect.Equal(t, "the plugins after the upgrade", m.Sh("cd /usr/lib/cni; readlink bridge portmap host-local tap | xargs; ./sbr"), "cleat cleat cleat cleat\n2")
			if findings := m.Cleat("doctor"); strings.Contains(findings, "installation") {
				t.Errorf("the doctor finds fault:\n%s", findings)
			}
			cycle(t, m.Host)

			m.Cleat("uninstall --bin-dir " + dir)
			expect.Equal(t, "the plugins after uninstall", m.Sh("cd /usr/lib/cni; ls -A | xargs; ./bridge; ./tap"), "bridge host-local portmap sbr tap\n2\n2")
			expect.Equal(t, "the diversions", m.Sh("dpkg-divert --list"), theirs)
			expect.Equal(t, "what dpkg finds altered", m.Sh("dpkg --verify plugins"), "")
		})
	}
}

// A package that comes after Cleat overwrites it, as does an archive that is unpacked there.
func TestTheDoctorSeesPluginsComeBack(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.BinDir = "/usr/lib/cni"
	m.Sh("mkdir /usr/lib/cni; touch /usr/lib/cni/bridge; %s/bin/cleat install --replace --bin-dir /usr/lib/cni", clone)
	m.installPlugins("1", "other")
	expect.Contains(t, m.Cleat("doctor"), "next upgrade will overwrite")
	m.installPlugins("2", "bridge portmap")
	findings, err := m.Try("/usr/lib/cni/cleat doctor")
	if expect.Contains(t, findings, "another package's bridge, portmap", "cleat install --replace --bin-dir /usr/lib/cni"); err == nil {
		t.Error("the doctor exits with 0")
	}
	m.Cleat("install --replace --bin-dir /usr/lib/cni")
	m.installPlugins("3", "bridge portmap")
	m.Cleat("doctor")

	// These projects' own installers write their plugins each time that they start.
	m.Sh("cd /usr/lib/cni; for name in flannel whereabouts multus-shim multus calico calico-ipam; do rm $name; cp /bin/true $name; done")
	m.Cleat("doctor")
	m.Cleat("uninstall --handover --bin-dir /usr/lib/cni")
	if findings := m.Sh("/usr/lib/cni/cleat doctor || true"); strings.Contains(findings, "install --replace") {
		t.Errorf("after a handover, the doctor asks to undo it:\n%s", findings)
	}
}

// The DaemonSet's installer sees only the plugin directory.
func TestTheDaemonSetsAgentDiverts(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.installPlugins("1", "bridge")
	m.Sh(`mkdir /run/plugins /run/host; mount --bind /usr/lib/cni /run/plugins; mount --rbind / /run/host
		CLEAT_HOST_ROOT=/run/absent %s/bin/cleat install --replace --bin-dir /run/plugins`, clone)
	agent := m.Start(nil, clone+"/bin/cleatd", "--standalone", "--host-root=/run/host", "--cni-bin-dir=/usr/lib/cni")
	nettest.Eventually(t, "the diversions", func() bool { return strings.Contains(agent.Log(), "diverted") })
	m.installPlugins("2", "bridge")
	expect.Equal(t, "bridge after the upgrade", m.Sh("readlink /usr/lib/cni/bridge"), "cleat")
}
