package nettest

const busConfig = `<busconfig>
	<listen>unix:path=/run/dbus/system_bus_socket</listen>
	<auth>EXTERNAL</auth>
	<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

// AskFirewalld is a command that lacks a method and its arguments. It is much quicker than firewall-cmd.
const AskFirewalld = "dbus-send --system --print-reply=literal --reply-timeout=60000 --dest=org.fedoraproject.FirewallD1 /org/fedoraproject/FirewallD1 "

// StartFirewalld runs the real one, on a system bus in the host's own /run, and puts its client at /run/firewall-cmd.
// It loads few services, to start sooner. zones has the content of zones' files. The host must have a PrivateEtc.
func (h *Host) StartFirewalld(backend string, zones map[string]string) *Daemon {
	h.t.Helper()
	root := h.Unpacked("firewalld")
	h.Sh(`mountpoint -q /etc; mkdir -p /run/dbus /run/defaults/services; echo '%[3]s' >/run/dbus/bus.conf
		cp -r %[1]s/etc/firewalld /etc
		sed -i 's/^FirewallBackend=.*/FirewallBackend=%[2]s/' /etc/firewalld/firewalld.conf
		ln -s %[1]s/usr/bin/firewall-cmd /run/firewall-cmd
		cd %[1]s/usr/lib/firewalld
		cp -r --parents zones/block.xml zones/drop.xml zones/public.xml zones/trusted.xml policies icmptypes services/ssh.xml services/dhcpv6-client.xml /run/defaults`,
		root, backend, busConfig)
	for name, content := range zones {
		h.Sh("cat >/etc/firewalld/zones/%s.xml <<'END'\n<zone>%s</zone>\nEND", name, content)
	}
	await := func(script string) {
		Eventually(h.t, script, func() bool {
			_, err := h.Try(script)
			return err == nil
		})
	}
	h.Start(nil, "dbus-daemon", "--nofork", "--config-file=/run/dbus/bus.conf")
	await("dbus-send --system --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.GetId")
	daemon := h.Start([]string{"PYTHONDONTWRITEBYTECODE=1"}, root+"/usr/sbin/firewalld", "--nofork", "--nopid", "--default-config=/run/defaults", "--log-target=console")
	await(AskFirewalld + "org.freedesktop.DBus.Properties.Get string:org.fedoraproject.FirewallD1 string:state | grep RUNNING")
	return daemon
}
