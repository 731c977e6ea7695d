package agent

import (
	"path/filepath"
	"strings"
	"testing"
)

const (
	busConfig = `<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><auth>EXTERNAL</auth>
		<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>`
	askFirewalld = "dbus-send --system --print-reply=literal --reply-timeout=60000 --dest=org.fedoraproject.FirewallD1 /org/fedoraproject/FirewallD1 "
)

// startFirewalld runs the real one, on a system bus in the host's own /run. It loads few services, to start sooner.
func (n *node) startFirewalld() {
	n.t.Helper()
	root, err := filepath.Abs("../../.cache/firewalld")
	if err != nil {
		n.t.Fatal(err)
	}
	n.write("/run/dbus/bus.conf", busConfig)
	n.Sh(`test -x %[1]s/usr/sbin/firewalld || { echo 'run scripts/packages.sh' >&2; exit 1; }
		mkdir -p /run/defaults/services; cp -r %[1]s/etc/firewalld /run/settings
		cd %[1]s/usr/lib/firewalld; cp -r zones policies icmptypes helpers /run/defaults
		cd services; cp ssh.xml dhcpv6-client.xml mdns.xml samba-client.xml netbios-ns.xml /run/defaults/services`, root)
	n.Start(nil, "dbus-daemon", "--nofork", "--config-file=/run/dbus/bus.conf")
	n.awaitThat("dbus-send --system --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.GetId")
	n.Start([]string{"PYTHONDONTWRITEBYTECODE=1"}, root+"/usr/sbin/firewalld", "--nofork", "--nopid", "--system-config=/run/settings", "--default-config=/run/defaults", "--log-target=console")
	n.awaitThat(askFirewalld + "org.freedesktop.DBus.Properties.Get string:org.fedoraproject.FirewallD1 string:state | grep RUNNING")
}

func TestFirewalldStartsAndReloads(t *testing.T) {
	t.Parallel()
	a, b := newSite(t, dualStack(hostGW)).pair()
	near, far := a.pod("near", routed, 8080), b.pod("far", bridged)
	a.startFirewalld()
	for range 2 {
		await(t, "the network in the zone", func() bool {
			sources := a.Sh(askFirewalld + "org.fedoraproject.FirewallD1.zone.getSources string:trusted")
			return strings.Contains(sources, "10.244.0.0/16") && strings.Contains(sources, "fd00:244::/56")
		})
		far.awaitPath(near)
		near.talksTo(far)
		near.leaves()
		near.isPublished(8080)
		a.Sh(askFirewalld + "org.fedoraproject.FirewallD1.reload")
	}
}
