package dist

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// installRPM builds a spec, and installs or upgrades its package.
func (m *machine) installRPM(spec, version string) {
	m.t.Helper()
	m.Sh(`top=$(mktemp -d -p /run)
		rpmbuild --quiet -bb -D "_topdir $top" -D "_tmppath $top" -D "_dbpath $top/db" -D 'tree /run/tree' -D 'cleat_version %s' -D 'cleat_release 1' %s
		rpm --dbpath /var/lib/rpm --upgrade --nodeps $top/RPMS/*/*.rpm`, version, spec)
}

const pluginsSpec = `Name: containernetworking-plugins
Version: %{cleat_version}
Release: 1
Summary: plugins
License: none
%description
%install
for name in bridge flannel; do echo 'echo %{version}' | install -D /dev/stdin %{buildroot}/usr/libexec/cni/$name; done
%files
/usr/libexec/cni`

func TestTheRPMsScripts(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.Sh("cat >/run/plugins.spec <<'END'\n%s\nEND", pluginsSpec)
	// Packing the programs takes seconds, and the scripts need only the units.
	m.Sh(`for file in bin/cleat libexec/cleat/cleat share/bash-completion/completions/cleat share/fish/vendor_completions.d/cleat.fish \
			share/zsh/site-functions/_cleat share/doc/cleat/README share/man/man8/cleat.8; do install -D /dev/null /run/tree/usr/$file; done
		install -D -m 644 -t /run/tree/usr/lib/systemd/system %s/deploy/systemd/cleatd.service
		cd /run/tree/usr/lib/systemd/system; cp cleatd.service cleat-dhcp.service; echo '[Unit]' >cleat-dhcp.socket`, clone)
	m.installRPM("/run/plugins.spec", "1")
	m.installRPM(clone+"/deploy/rpm/cleat.spec", "1")
	expect.Equal(t, "cleatd.service", m.Sh("systemctl is-enabled cleatd"), "enabled")
	m.Sh("%s/bin/cleat install --replace --bin-dir /usr/libexec/cni", clone)

	m.installRPM("/run/plugins.spec", "2")
	expect.Equal(t, "the plugins after their upgrade",
		m.Sh("cd /usr/libexec/cni; readlink bridge; cmp cleat flannel; sh .cleat-replaced/bridge; sh .cleat-replaced/flannel"), "cleat\n2\n2")
	// Flannel's installer does this, which must not reach the other plugins.
	m.Sh("cd /usr/libexec/cni; cp -f /bin/true flannel")
	expect.Contains(t, m.Sh("/usr/libexec/cni/bridge 2>&1"), "Cleat")

	m.Sh("rpm --dbpath /var/lib/rpm --erase cleat")
	expect.Equal(t, "what is left of the units", m.Sh("find /etc/systemd/system -name 'cleat*'"), "")
}
