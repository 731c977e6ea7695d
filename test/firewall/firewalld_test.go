package firewall

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/nettest"
)

const busConfig = `<busconfig>
	<listen>unix:path=/run/dbus/system_bus_socket</listen>
	<auth>EXTERNAL</auth>
	<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

// startFirewalld runs the real one, on a system bus in the host's own /run.
func (h *host) startFirewalld(backend string) {
	h.t.Helper()
	root, err := filepath.Abs("../../.cache/firewalld")
	if err != nil {
		h.t.Fatal(err)
	}
	h.Sh(`test -x %[1]s/usr/sbin/firewalld || { echo 'run scripts/packages.sh' >&2; exit 1; }
		mkdir /run/dbus /run/defaults; echo '%[2]s' >/run/dbus/bus.conf
		cp -r %[1]s/etc/firewalld /run/settings; sed -i 's/^FirewallBackend=.*/FirewallBackend=%[3]s/' /run/settings/firewalld.conf
		cd %[1]s/usr/lib/firewalld; cp -r zones policies icmptypes /run/defaults
		mkdir /run/defaults/services; cd services; cp ssh.xml dhcpv6-client.xml mdns.xml samba-client.xml netbios-ns.xml /run/defaults/services
		cp -r ../helpers /run/defaults`, root, busConfig, backend)
	h.daemon("dbus-daemon", "--nofork", "--config-file=/run/dbus/bus.conf")
	nettest.Eventually(h.t, "the bus", func() bool {
		_, err := h.Try("dbus-send --system --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.GetId")
		return err == nil
	})
	h.daemon(root+"/usr/sbin/firewalld", "--nofork", "--nopid", "--system-config=/run/settings", "--default-config=/run/defaults", "--log-target=console")
	nettest.Eventually(h.t, "firewalld", func() bool {
		state, _ := h.Try(firewalldCall("org.freedesktop.DBus.Properties.Get", "org.fedoraproject.FirewallD1", "state"))
		return strings.Contains(state, "RUNNING")
	})
}

func firewalldCall(method string, args ...string) string {
	call := "dbus-send --system --print-reply=literal --reply-timeout=60000 --dest=org.fedoraproject.FirewallD1 /org/fedoraproject/FirewallD1 " + method
	for _, arg := range args {
		call += " string:" + arg
	}
	return call
}

func (h *host) firewalld(method string, args ...string) string {
	h.t.Helper()
	return h.Sh("%s", firewalldCall("org.fedoraproject.FirewallD1."+method, args...))
}

func (h *host) wantInZone(zone string, pods ...*pod) {
	h.t.Helper()
	var want []string
	for _, p := range pods {
		want = append(want, fmt.Sprintf("%s/32", p.addr(v4)), fmt.Sprintf("%s/128", p.addr(v6)))
	}
	got := slices.DeleteFunc(strings.Fields(h.firewalld("zone.getSources", zone)), func(word string) bool { return !strings.Contains(word, "/") })
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		h.t.Fatalf("zone %s has %v, want %v", zone, got, want)
	}
}

func TestFirewalld(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nftables", "iptables"} {
		parallel(t, backend, func(t *testing.T) {
			h := newHost(t, nft)
			early := h.start("early", network{}, tcp(8080))
			h.startFirewalld(backend)
			early.CannotReach(v4.outside, 80)
			h.Drifted(early.ID, "lacks")

			native := h.start("native", network{native: true, number: 1}, tcp(8081))
			named := h.start("named", network{firewall: keys{"backend": "firewalld"}}, tcp(8082))
			allWork := func() {
				t.Helper()
				for port, p := range map[int]*pod{8080: early, 8081: native, 8082: named} {
					p.works(port)
					p.must("CHECK")
				}
				early.Reaches("named", named.addr(v6), 80)
				native.Reaches("early", early.addr(v4), 80)
			}
			allWork()
			h.wantInZone("trusted", early, native, named)

			h.firewalld("reload")
			h.Drifted(named.ID, "lacks")
			zoned := h.start("zoned", network{firewall: keys{"firewalldZone": "block"}})
			allWork()
			h.wantInZone("block", zoned)
			zoned.CannotReach(v4.outside, 80)

			lost := h.newPod("lost", network{firewall: keys{"firewalldZone": "nowhere"}})
			wantRefusal(t, lost.run("ADD"), invalidConfig, "firewalldZone", "nowhere")
			h.del(lost, zoned, early)
			h.wantInZone("block")
			h.wantInZone("trusted", native, named)

			h.firewalld("reload")
			h.del(native, named)
			h.wantInZone("trusted")
			h.wantNothingLeft()
			h.wantNoEvent("warn")
		})
	}
}

func TestFirewalldIsMissing(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	p := h.newPod("a", network{firewall: keys{"backend": "firewalld"}}, tcp(8080))
	wantRefusal(t, p.run("ADD"), tryAgainLater, "backend", "firewalld")
	h.del(p)
	h.wantNothingLeft()
}
