package agent

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/nettest"
)

const (
	busConfig = `<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><auth>EXTERNAL</auth>
		<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>`
	askFirewalld = "dbus-send --system --print-reply=literal --reply-timeout=60000 --dest=org.fedoraproject.FirewallD1 /org/fedoraproject/FirewallD1 "
)

// startFirewalld runs the real one, on a system bus in the host's own /run. It loads few services, to start sooner.
func (n *node) startFirewalld(backend string) *nettest.Daemon {
	n.t.Helper()
	root, err := filepath.Abs("../../.cache/firewalld")
	if err != nil {
		n.t.Fatal(err)
	}
	n.PrivateEtc()
	n.write("/run/dbus/bus.conf", busConfig)
	n.Sh(`test -x %[1]s/usr/sbin/firewalld || { echo 'run scripts/packages.sh' >&2; exit 1; }
		mkdir -p /run/defaults/services; cp -r %[1]s/etc/firewalld /etc
		sed -i 's/^FirewallBackend=.*/FirewallBackend=%[2]s/' /etc/firewalld/firewalld.conf
		ln -s %[1]s/usr/bin/firewall-cmd /run/firewall-cmd
		cd %[1]s/usr/lib/firewalld; cp -r zones policies icmptypes helpers /run/defaults
		cd services; cp ssh.xml dhcpv6-client.xml mdns.xml samba-client.xml netbios-ns.xml /run/defaults/services`, root, backend)
	n.Start(nil, "dbus-daemon", "--nofork", "--config-file=/run/dbus/bus.conf")
	n.awaitThat("dbus-send --system --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.GetId")
	daemon := n.Start([]string{"PYTHONDONTWRITEBYTECODE=1"}, root+"/usr/sbin/firewalld", "--nofork", "--nopid", "--default-config=/run/defaults", "--log-target=console")
	n.awaitThat(askFirewalld + "org.freedesktop.DBus.Properties.Get string:org.fedoraproject.FirewallD1 string:state | grep RUNNING")
	return daemon
}

func (n *node) firewallCmd(args string) string {
	n.t.Helper()
	return n.Sh("PYTHONDONTWRITEBYTECODE=1 /run/firewall-cmd %s", args)
}

func (n *node) sourcesOf(zone string) string {
	text, _ := n.Try(askFirewalld + "org.fedoraproject.FirewallD1.zone.getSources string:" + zone)
	return text
}

// awaitRefusal waits until a port of the pod's node is closed to it.
func (p *pod) awaitRefusal(port int) {
	p.node.t.Helper()
	for _, address := range p.node.addresses() {
		await(p.node.t, fmt.Sprintf("port %d of %s to close", port, address), func() bool {
			_, err := p.Fetch("tcp", address, port, 250*time.Millisecond)
			return err != nil
		})
	}
}

func TestFirewalldStartsAndReloads(t *testing.T) {
	each(t, map[string]string{"nftables": hostGW, "iptables": vxlan}, func(t *testing.T, backend string) {
		s := newSite(t, dualStack(backend))
		a, b := s.node().start("--ip-masq", "--iptables-resync=1"), s.node().start("--ip-masq")
		meet(a, b)
		near, beside, far := a.pod("near", routed, 8080), a.pod("beside", bridged), b.pod("far", bridged)
		const ssh, offered, private = 22, 6443, 7000
		for _, port := range []int{ssh, offered, private} {
			a.Serve("host", port)
		}
		a.stop()
		a.startFirewalld(filepath.Base(t.Name()))
		// The default zone is not the uplink's, and offers more.
		a.Sh(`cd /etc/firewalld/zones
			echo '<zone><port port="%d" protocol="tcp"/></zone>' >public.xml
			echo '<zone><interface name="eth0"/><service name="ssh"/><port port="%d" protocol="tcp"/><port port="8472" protocol="udp"/><masquerade/></zone>' >work.xml`, private, offered)
		a.firewallCmd("--reload")
		a.up(a.flags...)
		// A Service leads to a port of the host that is closed otherwise.
		a.Sh("nft 'table ip proxy { chain prerouting { type nat hook prerouting priority -100; ip daddr 10.96.0.1 tcp dport 443 dnat to %s:%d; }; }'", a.V4, private)
		check := func() {
			t.Helper()
			far.awaitPath(near)
			near.talksTo(far)
			near.talksTo(beside)
			near.leaves()
			near.isPublished(8080)
			beside.Reaches("near", a.V4, 8080)
			near.Reaches("host", "10.96.0.1", 443)
			for i, address := range a.addresses() {
				a.Reaches("near", near.result.Addr(i), 80)
				b.Reaches("near", near.result.Addr(i), 80)
				near.Reaches("host", address, offered)
				near.Sh("busybox ping -c 1 -W 5 %s", address)
				near.CannotReach(address, private)
				beside.CannotReach(beside.result.IPs[i].Gateway.String(), private)
			}
		}
		check()
		near.Reaches("host", a.V4, ssh)
		wantNotIn(t, a.sourcesOf("trusted"), "/")
		if backend == vxlan {
			s.Sh("ip route add %s via %s", a.subnet(), a.V4)
			s.CannotReach(near.addr(), 80)
		}

		// Pods follow what the network is offered.
		a.firewallCmd(fmt.Sprintf("--zone=work --add-port=%d/tcp", private))
		awaitAnswer(a, near.Namespace, "host", a.V4, private)
		a.firewallCmd("--reload")
		near.awaitRefusal(private)
		awaitAnswer(a, near.Namespace, "host", a.V4, ssh)
		a.agent.Await()
		check()

		// The zone outlasts a reload with no agent.
		a.stop()
		a.firewallCmd("--reload")
		far.awaitPath(near)
		near.Reaches("host", a.V4, offered)
		near.CannotReach(a.V4, private)

		a.Cleat("uninstall --force --bin-dir " + t.TempDir() + " --conf-dir " + confDir)
		wantNotIn(t, a.Rules(), "10.244.")
		wantEqual(t, "files", a.Sh("find /etc/firewalld -name 'cleat*'"), "")
		a.firewallCmd("--reload")
		wantNotIn(t, strings.ToLower(a.Rules()+a.firewallCmd("--get-zones")), "cleat")
	})
}

func TestUpgradeLeavesFirewalldsTrustedZone(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(vxlan)).node().up("--ip-masq")
	p := n.pod("p", routed)
	n.Serve("host", 7000)
	n.Serve("admin", 7001)
	n.stop()
	// The first release trusted a range as wide as this where it followed the nodes' subnets.
	n.Sh(`jq -c 'del(.uplink) | .networks = ["10.0.0.0/8"]' /run/cleat/node.json >/run/old; mv /run/old /run/cleat/node.json`)
	firewalld := n.startFirewalld("nftables")
	n.firewallCmd("--zone=trusted --add-source=10.0.0.0/8 --add-source=10.244.0.0/16 --add-source=203.0.113.0/24")
	p.Reaches("host", n.V4, 7000)

	// The one reload must cost nobody what is only in the running firewall.
	n.firewallCmd("--add-port=7001/tcp")
	n.firewallCmd("--add-forward-port=port=7002:proto=tcp:toport=7001")
	n.firewallCmd("--remove-service=ssh")
	n.firewallCmd("--direct --add-rule ipv4 filter INPUT 0 -p tcp --dport 25 -j DROP")
	n.iptables("nft", "-t nat -N KUBE-SERVICES", "-t nat -A KUBE-SERVICES -p tcp --dport 1 -j RETURN", "-t nat -A PREROUTING -j KUBE-SERVICES")
	const theirs = "iptables-nft-save | grep '^-A' | grep -v CLEAT"
	rules, zone := n.Sh(theirs), n.firewallCmd("--info-zone=public")
	n.up("--ip-masq")
	wantEqual(t, "others' rules", n.Sh(theirs), rules)
	wantEqual(t, "the default zone", n.firewallCmd("--info-zone=public"), zone)
	wantEqual(t, "the trusted sources", n.firewallCmd("--zone=trusted --list-sources"), "203.0.113.0/24")
	p.leaves()
	p.CannotReach(n.V4, 7000)
	p.Reaches("admin", n.V4, 7001)

	// kube-proxy in IPVS mode and a DNS cache have local addresses, and only those are open.
	n.Serve("cache", 53)
	n.Sh(`ip link add nodelocaldns type bridge; ip addr add 169.254.20.10/32 dev nodelocaldns
		ip link add kube-ipvs0 type bridge; ip addr add 10.96.0.1/32 dev kube-ipvs0`)
	n.ServeAt("service", "10.96.0.1:443")
	awaitAnswer(n, p.Namespace, "cache", "169.254.20.10", 53)
	awaitAnswer(n, p.Namespace, "service", "10.96.0.1", 443)
	p.CannotReach(n.V4, 53)
	p.CannotReach("169.254.20.10", 7000)
	p.CannotReach(n.V4, 7000)

	n.stop()
	firewalld.Stop()
	n.Cleat("uninstall --force --bin-dir " + t.TempDir() + " --conf-dir " + confDir)
	wantEqual(t, "files that a stopped firewalld would load", n.Sh("find /etc/firewalld -name 'cleat*'"), "")
}
