package hosts

import (
	"net/netip"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// shape is a kind of host. Its functions do what its administrator's programs would.
type shape struct {
	name string
	// boot runs once the uplink has its addresses, before any container starts.
	boot func(h *host)
	// reload reloads the firewall. A shape with none reloads Debian's nftables.conf, which flushes the ruleset and accepts all.
	reload func(h *host)
	// ifup gives the uplink its addresses and routes, if they are not the usual static ones.
	ifup func(h *host)
	// afterNFTLoad is for a firewall that does not take kindly to "nft -f" of the whole ruleset, which has returned err.
	afterNFTLoad func(h *host, err error)
	// closed says that the firewall keeps the outside from all the host's ports but ssh.
	closed bool
	// check fails unless what is particular to the host is as its administrator made it.
	check func(h *host)
}

var shapes = []shape{
	{name: "docker", boot: loadDockersRules, reload: loadDockersRules, check: func(h *host) {
		if !h.flushed {
			h.Sh("nft list chain ip filter FORWARD >/run/forward; grep 'policy drop' /run/forward; grep 'jump DOCKER-USER' /run/forward")
		}
	}},
	{name: "ufw", closed: true, boot: enableUFW, reload: func(h *host) { h.Sh("PYTHONDONTWRITEBYTECODE=1 ufw reload") }, afterNFTLoad: func(h *host, err error) {
		// nft cannot read back ufw's own ICMPv6 rules, and then changes nothing.
		if err != nil && (!strings.Contains(err.Error(), "xt match icmp6") || strings.Contains(strings.ToLower(err.Error()), "cleat")) {
			h.t.Fatal(err)
		}
	}},
	{name: "firewalld", closed: true, boot: func(h *host) { h.StartFirewalld("nftables", nil) }, reload: reloadFirewalld, afterNFTLoad: func(h *host, err error) {
		if err != nil {
			h.t.Fatal(err)
		}
		// firewalld has lost track of its own rules until its reload. DEL and ADD must succeed meanwhile.
		h.replace(h.containers[2])
		reloadFirewalld(h)
	}},
	{name: "nftables.conf", closed: true, boot: loadNFTablesConf, reload: loadNFTablesConf},
	{name: "vpn", boot: connectVPN},
	{name: "advertised", ifup: listenToTheRouter, check: func(h *host) {
		// The route would outlive the test, so it must be shown to come back.
		h.Sh("ip -6 route flush default")
		h.advertise()
	}},
	{name: "bridge", ifup: bridgeTheUplink, check: func(h *host) {
		h.same("the bridge", h.Sh("ip -oneline link show lan | grep -o 'mtu [0-9]*\\|link/ether [^ ]*'; cat /proc/sys/net/ipv6/conf/lan/accept_ra"),
			"mtu 9000\nlink/ether "+h.Sh("ip -brief link show uplink | awk '{print $3}'")+"\n2")
	}},
	{name: "two uplinks", boot: plugSecondUplink},
}

func reloadFirewalld(h *host) { h.Sh("%s org.fedoraproject.FirewallD1.reload", nettest.AskFirewalld) }

// loadDockersRules makes the rules of a Docker 20.10 with no containers, as each start of dockerd does.
func loadDockersRules(h *host) {
	h.Sh(`ip link show docker0 2>/dev/null || { ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0; }
		sysctl -qw net.ipv4.ip_forward=1
		iptables-restore <<-END
		*filter
		:FORWARD DROP
		:DOCKER -
		:DOCKER-USER -
		:DOCKER-ISOLATION-STAGE-1 -
		:DOCKER-ISOLATION-STAGE-2 -
		-A FORWARD -j DOCKER-USER
		-A FORWARD -j DOCKER-ISOLATION-STAGE-1
		-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
		-A FORWARD -o docker0 -j DOCKER
		-A FORWARD -i docker0 ! -o docker0 -j ACCEPT
		-A FORWARD -i docker0 -o docker0 -j ACCEPT
		-A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
		-A DOCKER-ISOLATION-STAGE-1 -j RETURN
		-A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
		-A DOCKER-ISOLATION-STAGE-2 -j RETURN
		-A DOCKER-USER -j RETURN
		COMMIT
		*nat
		:DOCKER -
		-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
		-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
		-A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
		-A DOCKER -i docker0 -j RETURN
		COMMIT
		END`)
}

// enableUFW runs the real one, with its defaults: input and forwarding are dropped.
func enableUFW(h *host) {
	h.Sh(`mkdir -p /run/ufw/lib; cp -r %[1]s/lib/ufw /run/ufw/lib; cp -r %[1]s/etc/ufw %[1]s/etc/default /etc
		mount -t overlay -o lowerdir=/run/ufw:%[1]s/usr:/usr overlay /usr
		cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/* /etc/ufw
		export PYTHONDONTWRITEBYTECODE=1
		ufw allow 22/tcp; ufw --force enable`, h.Unpacked("ufw"))
}

// loadNFTablesConf loads the ruleset that guides give for a server.
func loadNFTablesConf(h *host) {
	h.Sh(`nft -f - <<-END
		flush ruleset
		table inet filter {
			chain input {
				type filter hook input priority filter; policy drop;
				ct state invalid drop
				ct state established,related accept
				iif lo accept
				meta l4proto { icmp, ipv6-icmp } accept
				tcp dport 22 accept
			}
			chain forward {
				type filter hook forward priority filter; policy drop;
			}
		}
		END`)
}

// connectVPN sends all but the LAN to an exit node, by a table ahead of main, as Tailscale does.
func connectVPN(h *host) {
	exit := h.NewContainer("exit")
	h.Sh(`ip link add vpn0 type veth peer name eth0 netns exit
		echo 0 >/proc/sys/net/ipv6/conf/vpn0/accept_dad
		ip addr add 100.64.0.1/30 dev vpn0; ip addr add fd7a::1/126 dev vpn0 nodad; ip link set vpn0 up
		ip route add default via 100.64.0.2 table 52; ip route add throw 192.0.2.0/24 table 52
		ip route add default via fd7a::2 table 52; ip route add throw 2001:db8::/64 table 52
		for family in -4 -6; do ip $family rule add priority 5270 lookup 52; done`)
	exit.Sh("echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip addr add 100.64.0.2/30 dev eth0; ip addr add fd7a::2/126 dev eth0 nodad; ip link set eth0 up")
	h.leadsToTheInternet(exit)
}

func listenToTheRouter(h *host) {
	// A host drops the route through a neighbour that says that it is no router.
	h.outside.Sh("sysctl -qw net.ipv6.conf.all.forwarding=1")
	h.Sh("ip addr replace %s/24 dev uplink; ip route replace default via %s", nettest.HostV4, nettest.OutsideV4)
	h.Sh("ip -6 route flush default; ip addr replace %s/64 dev uplink nodad", nettest.HostV6)
	h.advertise()
}

func (h *host) advertise() {
	h.t.Helper()
	nettest.Eventually(h.t, "an advertised default route", func() bool {
		h.outside.Advertise("eth0", nettest.Advertisement{Lifetime: time.Hour, Prefix: netip.MustParsePrefix("2001:db8::/64")})
		return h.Sh("ip -6 route show default proto ra") != ""
	})
}

// bridgeTheUplink puts the host's addresses on a bridge with jumbo frames, which the networks then share with it.
func bridgeTheUplink(h *host) {
	h.bridge = "lan"
	h.outside.Sh("ip link set eth0 mtu 9000")
	h.Sh(`ip link show lan 2>/dev/null || {
			ip addr flush dev uplink; ip link set uplink mtu 9000
			ip link add lan type bridge; ip link set uplink master lan
			sysctl -qw net.ipv6.conf.lan.accept_dad=0 net.ipv6.conf.lan.accept_ra=2
			ip link set lan up
		}`)
	h.configure("lan")
}

// plugSecondUplink adds a standby uplink, with the routing rule that lets it answer for its own address.
func plugSecondUplink(h *host) {
	other := h.NewContainer("other")
	h.Sh(`ip link add standby type veth peer name eth0 netns other
		sysctl -qw net.ipv6.conf.standby.accept_dad=0 net.ipv4.conf.all.rp_filter=2
		ip addr add 198.51.100.1/24 dev standby; ip addr add 2001:db8:1::1/64 dev standby nodad; ip link set standby up
		for gateway in 198.51.100.2 2001:db8:1::2; do ip route add default via $gateway metric 2000; ip route add default via $gateway table 200; done
		ip rule add from 198.51.100.1 lookup 200; ip -6 rule add from 2001:db8:1::1 lookup 200`)
	other.Sh("echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip addr add 198.51.100.2/24 dev eth0; ip addr add 2001:db8:1::2/64 dev eth0 nodad; ip link set eth0 up")
	serveTheInternet(other)
	// Its clients come from the internet, to which the main table leads by the first uplink.
	other.Sh("ip route add 198.51.100.1 dev eth0 src %s; ip route add 2001:db8:1::1 dev eth0 src %s", internet[0], internet[1])
	h.standby = other
	h.entrances = append(h.entrances, entrance{other, []string{"198.51.100.1", "2001:db8:1::1"}})
}
