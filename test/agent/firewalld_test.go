package agent

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (n *node) startFirewalld(backend string, zones map[string]string) *nettest.Daemon {
	n.t.Helper()
	n.PrivateEtc()
	return n.StartFirewalld(backend, zones)
}

func (n *node) firewallCmd(args string) string {
	n.t.Helper()
	return n.Sh("PYTHONDONTWRITEBYTECODE=1 /run/firewall-cmd %s", args)
}

// callFirewalld is much quicker than firewall-cmd.
func (n *node) callFirewalld(method string) string {
	n.t.Helper()
	return n.Sh("%sorg.fedoraproject.FirewallD1.%s", nettest.AskFirewalld, method)
}

// awaitRefusal waits until a port of the pod's node is closed to it.
func awaitRefusal(p *nettest.Pod, port int) {
	p.Node.T.Helper()
	for _, address := range p.Node.Addresses() {
		nettest.Eventually(p.Node.T, fmt.Sprintf("port %d of %s to close", port, address), func() bool {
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
		// The default zone is not the uplink's, and offers more.
		firewalld := a.startFirewalld(filepath.Base(t.Name()), map[string]string{
			"public": fmt.Sprintf(`<port port="%d" protocol="tcp"/>`, private),
			"work":   fmt.Sprintf(`<interface name="eth0"/><service name="ssh"/><port port="%d" protocol="tcp"/><port port="8472" protocol="udp"/><masquerade/>`, offered),
		})
		a.up(a.flags...)
		// A Service leads to a port of the host that is closed otherwise.
		a.Sh("nft 'table ip proxy { chain prerouting { type nat hook prerouting priority -100; ip daddr 10.96.0.1 tcp dport 443 dnat to %s:%d; }; }'", a.V4, private)
		check := func(loaded bool) {
			t.Helper()
			awaitPath(far, near)
			near.TalksTo(far)
			near.TalksTo(beside)
			wantMasquerade(near)
			wantPublished(near, 8080)
			beside.Reaches("near", a.V4, 8080)
			near.Reaches("host", "10.96.0.1", 443)
			for i, address := range a.Addresses() {
				a.Reaches("near", near.Result.Addr(i), 80)
				if loaded || backend == vxlan {
					b.Reaches("near", near.Result.Addr(i), 80)
				}
				near.Reaches("host", address, offered)
				near.Sh("busybox ping -c 1 -W 5 %s", address)
				near.CannotReach(address, private)
				beside.CannotReach(beside.Result.IPs[i].Gateway.String(), private)
			}
			near.Reaches("host", a.V4, ssh)
			if backend == vxlan {
				s.Sh("ip route replace %s via %s", a.subnet(), a.V4)
				s.CannotReach(near.Result.Addr(0), 80)
				s.Sh("ip route del %s", a.subnet())
			}
		}
		check(false)
		expect.Contains(t, a.findings("firewall"), map[string]string{hostGW: "problem", vxlan: "note"}[backend]+": firewalld has yet to load the zone cleat")

		// Pods follow what the network is offered.
		openPrivate := func() {
			t.Helper()
			a.callFirewalld(fmt.Sprintf("zone.addPort string:work string:%d string:tcp int32:0", private))
			awaitAnswer(a.t, near.Namespace, "host", a.V4, private)
		}
		openPrivate()

		// The zone comes into force at a reload, with no agent.
		a.stop()
		a.callFirewalld("reload")
		expect.Lacks(t, a.callFirewalld("zone.getSources string:trusted"), "/")
		awaitPath(far, near)
		near.Reaches("host", a.V4, offered)
		near.CannotReach(a.V4, private)

		a.up(a.flags...)
		expect.Lacks(t, a.findings("firewall"), "yet to load")
		openPrivate()
		a.callFirewalld("reload")
		awaitRefusal(near, private)
		awaitAnswer(a.t, near.Namespace, "host", a.V4, ssh)
		a.agent.Await()
		check(true)
		expect.Lacks(t, a.agent.Log(), "firewalld forwards")

		a.stop()
		a.Cleat("uninstall --force --bin-dir " + t.TempDir() + " --conf-dir " + confDir)
		expect.Lacks(t, a.Rules(), "10.244.")
		expect.Equal(t, "files", a.Sh("find /etc/firewalld -name 'cleat*'"), "")
		a.callFirewalld("reload")
		expect.Lacks(t, strings.ToLower(a.Rules()+a.callFirewalld("zone.getZones")), "cleat")
		expect.Lacks(t, firewalld.Log(), "ERROR", "WARNING")
	})
}

func TestUpgradeKeepsFirewalldsRuntimeSettings(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(vxlan)).node().up("--ip-masq")
	p := n.pod("p", routed)
	n.Serve("host", 7000)
	n.Serve("admin", 7001)
	n.stop()
	// The first release trusted a range as wide as this where it followed the nodes' subnets.
	n.Sh(`jq -c 'del(.uplink) | .networks = ["10.0.0.0/8"]' /run/cleat/node.json >/run/old; mv /run/old /run/cleat/node.json`)
	firewalld := n.startFirewalld("nftables", nil)
	for _, source := range []string{"10.0.0.0/8", "10.244.0.0/16", "192.0.2.0/24"} {
		n.callFirewalld("zone.addSource string:trusted string:" + source)
	}
	p.Reaches("host", n.V4, 7000)

	// A reload would lose what is only in the running firewall, and put in force what is only in the files.
	n.firewallCmd("--permanent --set-target=DROP")
	n.callFirewalld("zone.addPort string:public string:7001 string:tcp int32:0")
	n.callFirewalld("zone.addForwardPort string:public string:7002 string:tcp string:7001 string: int32:0")
	n.callFirewalld("zone.removeService string:public string:ssh")
	n.callFirewalld(`zone.addRichRule string:public 'string:rule port port=7000 protocol=tcp reject' int32:0`)
	n.callFirewalld("direct.addRule string:ipv4 string:filter string:INPUT int32:0 array:string:-p,tcp,--dport,25,-j,DROP")
	n.iptables("nft", "-t nat -N KUBE-SERVICES", "-t nat -A KUBE-SERVICES -p tcp --dport 1 -j RETURN", "-t nat -A PREROUTING -j KUBE-SERVICES")
	const theirs, public = "iptables-nft-save | grep '^-A' | grep -v CLEAT", "getZoneSettings string:public"
	rules, zone := n.Sh(theirs), n.callFirewalld(public)
	n.up("--ip-masq")
	expect.Equal(t, "others' rules", n.Sh(theirs), rules)
	expect.Equal(t, "the default zone", n.callFirewalld(public), zone)
	expect.Lacks(t, n.callFirewalld("zone.getSources string:trusted"), "10.0.0.0/8")
	n.site.Reaches("host", n.V4, 7000)
	wantMasquerade(p)
	p.CannotReach(n.V4, 7000)
	p.Reaches("admin", n.V4, 7001)

	// kube-proxy in IPVS mode and a DNS cache have local addresses, and only those are open.
	n.Serve("cache", 53)
	n.Sh(`ip link add nodelocaldns type bridge; ip addr add 169.254.20.10/32 dev nodelocaldns
		ip link add kube-ipvs0 type bridge; ip addr add 10.96.0.1/32 dev kube-ipvs0`)
	n.ServeAt("service", "10.96.0.1:443")
	awaitAnswer(n.t, p.Namespace, "cache", "169.254.20.10", 53)
	awaitAnswer(n.t, p.Namespace, "service", "10.96.0.1", 443)
	p.CannotReach(n.V4, 53)
	p.CannotReach("169.254.20.10", 7000)
	p.CannotReach(n.V4, 7000)

	// Saving the runtime settings works, and uninstalling takes Cleat's out of both.
	n.stop()
	n.callFirewalld("runtimeToPermanent")
	uninstall := "uninstall --force --bin-dir " + t.TempDir() + " --conf-dir " + confDir
	n.Cleat(uninstall)
	for _, trusted := range []string{n.callFirewalld("getZoneSettings string:trusted"), n.Sh("cat /etc/firewalld/zones/trusted.xml")} {
		expect.Contains(t, trusted, "192.0.2.0/24")
		expect.Lacks(t, trusted, "10.244.", "priority")
	}

	// What the administrator has put in a zone stays there.
	n.callFirewalld("zone.addSource string:block string:10.244.0.0/16")
	n.up("--ip-masq").stop()
	expect.Lacks(t, n.callFirewalld("getZoneSettings string:trusted")+n.Sh("cat /etc/firewalld/zones/cleat.xml"), "10.244.0.0/1")
	firewalld.Stop()
	n.Cleat(uninstall)
	expect.Equal(t, "files that a stopped firewalld would load", n.Sh("find /etc/firewalld -name 'cleat*'"), "")
}
