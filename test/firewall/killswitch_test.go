package firewall

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"

	"github.com/cleatnet/cleat/internal/ledger"
)

// notOfVPN ends the kill switch in wg-quick's manual.
const notOfVPN = "-m mark ! --mark 51820 -m addrtype ! --dst-type LOCAL -j REJECT"

// besideNativeDrop loads a final drop in one table, and an output rule in another.
func besideNativeDrop(script string) func(*host) {
	return func(h *host) { nativeForward("ct state established accept")(h); h.Sh("%s", script) }
}

func nativeForward(rules string) func(*host) {
	return func(h *host) {
		h.loadNative("table inet guard { chain forward { type filter hook forward priority 0; policy drop; " + rules + "; }; }")
	}
}

func inIPTables(variant string, commands ...string) func(*host) {
	return func(h *host) { h.filterIn(variant, append(commands, "-P FORWARD DROP")...) }
}

// wantConfined checks whether a container can open a connection by the uplink.
func (p *pod) wantConfined(confined bool, f family) {
	p.host.t.Helper()
	if confined {
		p.CannotReach(f.outside, 80)
	} else {
		p.Reaches("outside", f.outside, 80)
	}
}

func TestContainersStayBehindAFinalDropThatIsAKillSwitch(t *testing.T) {
	t.Parallel()
	const replies = "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
	for name, load := range map[string]func(*host){
		"native":          nativeForward(`oifname "vpn0" accept; ct state established,related accept`),
		"both ways":       nativeForward(`oifname { "vpn0", "wg1" } accept; iifname "vpn0" accept`),
		"for a LAN":       nativeForward(`iifname "lan0" oif vpn0 ct state { new, established } accept; ip saddr 192.168.1.5 oifname "uplink" accept`),
		"iptables-legacy": inIPTables("legacy", "-A FORWARD -o vpn+ -j ACCEPT", "-A FORWARD -i vpn+ -j ACCEPT"),
		"iptables-nft":    inIPTables("nft", replies, "-A FORWARD -i docker0 ! -o docker0 -j ACCEPT", "-A FORWARD -o vpn0 -m conntrack --ctstate NEW -j ACCEPT"),
		"ufw's":           inIPTables("nft", "-N user", "-A user -o vpn0 -j ACCEPT", "-A OUTPUT -p 58 -j ACCEPT", "-A OUTPUT -j user", "-P OUTPUT DROP"),
		"wg-quick's":      inIPTables("legacy", "-A OUTPUT -p 58 -j ACCEPT", "-A OUTPUT ! -o vpn0 "+notOfVPN),
	} {
		parallel(t, name, func(t *testing.T) {
			h, n := newHost(t, nft), network{native: true}
			exit := h.connectVPN("$ip rule add pref 5270 lookup 52")
			load(h)
			p := h.start("a", n, tcp(8080))
			for _, f := range dualStack {
				wantSource(t, p.Reaches("exit", f.far, 80), inVPN[f])
				exit.Reaches("a", inVPN[f], 8080)
			}
			if said := h.Cleat("doctor --conf-dir /run/none || true"); !strings.Contains(said, "VPN's kill switch, so containers leave by vpn") {
				t.Errorf("the doctor says:\n%s", said)
			}

			// The VPN fails, and Cleat looks at the firewall again.
			h.Sh("ip link del vpn0")
			other := h.start("b", network{native: true, number: 1})
			p.must("CHECK")
			p.wantConfined(true, v4)
			other.wantConfined(true, v6)
			for _, f := range dualStack {
				h.Outside.Reaches("a", f.host, 8080)
				other.Reaches("a", p.addr(f), 80)
			}
			h.del(p, other)
			if listing := h.Rules(); strings.Contains(listing, "CLEAT") {
				t.Errorf("left behind:\n%s", listing)
			}
		})
	}
}

// No tunnel has had the default route here, so the rules alone decide. The link office is a tun device.
func TestKillSwitchesAreToldFromOtherFirewalls(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.Sh("ip tuntap add office mode tun; ip link set office up")
	p := h.start("a", network{native: true})
	for _, row := range []struct {
		name     string
		confined bool
		load     func(*host)
	}{
		{"a VPN that has yet to start", true, nativeForward(`ct state established accept; oifname "se-sto-001" accept`)},
		{"a tunnel with no route", true, nativeForward(`oifname vmap { "office" : accept, "br0" : drop }`)},
		{"all but the uplink", true, nativeForward(`oifname != "uplink" accept`)},
		{"an exception for the LAN", true, inIPTables("legacy", "-A FORWARD -o wg0 -j ACCEPT", "-A FORWARD -o uplink -p udp -j ACCEPT")},
		{"wg-quick's with a LAN", true, besideNativeDrop("iptables-legacy -I OUTPUT ! -o office ! -d 192.168.0.0/16 " + notOfVPN)},
		{"wg-quick's in iptables-nft", true, besideNativeDrop("iptables-nft -I OUTPUT ! -o wg0 ! -d 192.168.0.0/16 " + notOfVPN)},
		{"wg-quick's in nftables", true, besideNativeDrop(`nft 'table inet vpn { chain out { type filter hook output priority 0;
			oifname != "wg0" meta mark != 51820 fib daddr type != local reject; }; }'`)},
		{"all without the mark", true, inIPTables("nft", "-A OUTPUT -o lo -j ACCEPT", "-A OUTPUT -o wg0 -j ACCEPT", "-A OUTPUT "+notOfVPN)},
		{"one program kept to a VPN", false, inIPTables("nft", "-A OUTPUT ! -o wg0 -m mark --mark 7 -j REJECT")},
		{"an outbound filter beside a tunnel", false, inIPTables("nft", "-A OUTPUT -o office -j ACCEPT", "-A OUTPUT -m state --state NEW -j REJECT")},
		{"a metered link", false, inIPTables("nft", "-A OUTPUT -o wwan0 -m mark ! --mark 7 -j REJECT")},
		{"kube-proxy's mark", false, inIPTables("legacy", "-A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT")},
		{"a VPN server", false, inIPTables("legacy", "-A FORWARD -i office -j ACCEPT", "-A FORWARD -o office -j ACCEPT")},
		{"a VPN server that is stopped", false, inIPTables("nft", "-A FORWARD -i wg0 -j ACCEPT", "-A FORWARD -o wg0 -j ACCEPT")},
		{"replies to a VPN's clients", false, inIPTables("nft", "-A FORWARD -o wg0 -m state --state RELATED,ESTABLISHED -j ACCEPT")},
		{"Tailscale", false, inIPTables("nft", "-N ts-forward", "-A ts-forward -o tailscale0 -j ACCEPT", "-A FORWARD -j ts-forward")},
		{"a router with a tunnel", false, nativeForward(`iifname "lan0" oifname "uplink" accept; oifname "wg0" accept`)},
		{"a link to another site", false, nativeForward(`iifname "lan0" oifname "office" accept; oifname "wg0" ip daddr 10.8.0.0/24 accept`)},
		{"guests' bridges", false, nativeForward(`oifname "virbr0" accept; oifname "br-*" accept`)},
	} {
		t.Log(row.name)
		h.flush()
		h.filterIn("legacy", "-P FORWARD ACCEPT")
		row.load(h)
		h.Cleat("repair")
		p.wantConfined(row.confined, v4)
	}
}

// The final drop is in a shared chain here, after a denial of port 25. The link to the far addresses is named like a tunnel.
func TestPodsStayBehindAKillSwitchAndADenial(t *testing.T) {
	t.Parallel()
	onlyForHost := func(h *host) {
		h.iptablesFor(v4, "-A OUTPUT ! -o vpn0 "+notOfVPN, "-A FORWARD -p tcp --dport 25 -j REJECT")
	}
	for name, load := range map[string]func(*host){
		"iptables": inIPTables("nft", "-N rest", "-A rest -p tcp --dport 25 -j REJECT", "-A rest -j REJECT", "-A INPUT -p tcp --dport 7000 -j rest",
			"-A FORWARD -i lan0 -o vpn0 -j ACCEPT", "-A FORWARD -j rest"),
		"only for the host":                           onlyForHost,
		"only for the host, with the iptables driver": func(h *host) { h.driver = iptablesNFT; onlyForHost(h) },
		"native": func(h *host) {
			h.loadNative(`table inet guard { chain rest { tcp dport 25 reject; reject; }
				chain forward { type filter hook forward priority 0; tcp dport 26 jump rest; iifname "lan0" oifname "vpn0" accept; jump rest; }; }`)
		},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.connectVPN("$ip rule add pref 5270 lookup 52").Serve("mail", 25)
			own := []netip.Prefix{netip.MustParsePrefix("172.16.0.0/24")}
			pod := h.NewContainer("pod")
			h.Sh(`ip link add pod up type veth peer name eth0 netns pod; ip addr add 172.16.0.1/24 dev pod; echo 1 >/proc/sys/net/ipv4/ip_forward
				ip route add throw %s table 52; ip route add throw %s table 52`, own[0], v4.outside)
			pod.Sh("ip addr add 172.16.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 172.16.0.1")
			pod.Serve("pod", 80)
			h.Outside.Sh("ip route add %s via %s", own[0], v4.host)
			load(h)
			h.setNode(&ledger.Node{Networks: own, Subnets: own, Driver: ledger.Driver(h.driver.name), Forward: true, Masquerade: true})
			pod.Reaches("exit", v4.far, 80)
			h.Outside.Reaches("pod", "172.16.0.2", 80)
			pod.CannotReach(v4.far, 25)
			pod.CannotReach(v4.outside, 80)
		})
	}
}

// The host itself leaves by the uplink here. Only marked packets enter the VPN, and only those are forwarded.
func TestContainersStayBehindAKillSwitchThatAcceptsAMark(t *testing.T) {
	t.Parallel()
	for name, load := range map[string]func(*host){
		"native":   nativeForward("meta mark 0x100 accept"),
		"iptables": inIPTables("legacy", "-A FORWARD -m mark --mark 0x100/0xf00 -j ACCEPT"),
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.connectVPN("$ip rule add pref 100 fwmark 0x100/0xf00 lookup 52")
			load(h)
			h.Sh(`nft 'table ip vpn { chain in { type filter hook prerouting priority -150; ip daddr %s meta mark set 0x100; }; }'
				echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter`, v4.far)
			p := h.start("a", network{native: true}, tcp(8080))
			p.Reaches("exit", v4.far, 80)
			p.wantConfined(true, v4)
			h.Sh("ip link del vpn0; ip rule del pref 100")
			h.Cleat("repair")
			p.wantConfined(true, v4)
			h.Outside.Reaches("a", v4.host, 8080)
		})
	}
}

// The kill switches filter only the host's own traffic. Each lets it reach port 81 of the machine outside.
func TestContainersStayBehindAKillSwitchInAnOutputChain(t *testing.T) {
	t.Parallel()
	inOutput := func(rules ...string) func(*host) {
		return func(h *host) {
			for _, f := range dualStack {
				h.iptablesFor(f, append([]string{"-A OUTPUT -p 58 -j ACCEPT",
					"-A OUTPUT -p tcp -d " + f.outside + " -m multiport --dports 22,81:82 -j ACCEPT"}, rules...)...)
			}
		}
	}
	for name, row := range map[string]struct {
		driver
		load func(*host)
	}{
		"wg-quick's": {legacy, inOutput("-A OUTPUT ! -o vpn0 " + notOfVPN)},
		"OpenVPN's":  {iptablesNFT, inOutput("-A OUTPUT -o vpn+ -j ACCEPT", "-A OUTPUT -p udp --dport 1194 -j ACCEPT", "-P OUTPUT DROP")},
		"native": {nft, func(h *host) {
			h.loadNative(`table inet vpn { chain out { type filter hook output priority 0; policy drop; oifname { "lo", "vpn0" } accept
				meta l4proto ipv6-icmp accept; tcp dport 80 drop; ip daddr { 10.0.0.0/8, 192.0.2.0/25 } accept
				ip6 daddr 2001:db8::/64 tcp dport 81-90 accept; }; }`)
		}},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, row.driver)
			h.bridgeNetfilter(true)
			h.Outside.Serve("allowed", 81)
			h.connectVPN("$ip rule add pref 5270 lookup 52")
			p := h.start("a", network{withoutFirewall: true}, tcp(8080))
			row.load(h)
			h.Cleat("repair")
			for _, f := range dualStack {
				wantSource(t, p.Reaches("exit", f.far, 80), inVPN[f])
			}

			h.Sh("ip link del vpn0")
			p.wantConfined(true, v4)
			other := h.start("b", network{native: true, number: 1})
			other.wantConfined(true, v6)
			for _, f := range dualStack {
				p.Reaches("allowed", f.outside, 81)
				h.Outside.Reaches("a", f.host, 8080)
				other.Reaches("a", p.addr(f), 80)
			}
			expect.Contains(t, h.Cleat("doctor --conf-dir /run/none || true"), "has a VPN's kill switch for the host")
			if row.driver == nft {
				h.Sh("{ echo flush ruleset; nft list ruleset; } >/run/saved; nft -f /run/saved")
				p.Reaches("allowed", v6.outside, 81)
			}
			p.must("CHECK")
			h.wantNoEvent("CHECK")
			h.del(p, other)
			h.wantNothingLeft()
		})
	}
}

func TestOutboundFiltersAreToldFromKillSwitches(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.Sh("ip tuntap add office mode tun; ip link set office up")
	p := h.start("a", network{native: true, families: []family{v4}})
	native := func(rules string) string {
		return "nft 'table inet out { chain out { type filter hook output priority 0; " + rules + "; }; }'"
	}
	// These are ufw's chains with `default deny outgoing`. It drops forwarded traffic too.
	ufw := func(allowed ...string) string {
		script := `iptables-nft -P FORWARD DROP; iptables-nft -P OUTPUT DROP; iptables-nft -N ufw-before-output; iptables-nft -N ufw-user-output
			iptables-nft -A OUTPUT -j ufw-before-output; iptables-nft -A ufw-before-output -j ufw-user-output`
		for _, match := range allowed {
			script += "; iptables-nft -A ufw-user-output " + match + " -j ACCEPT"
		}
		return script
	}
	const wgQuick = "iptables-nft -A OUTPUT ! -o wg0 " + notOfVPN
	for _, row := range []struct {
		name     string
		confined bool
		script   string
	}{
		{"a VPN that has yet to start", true, native(`policy drop; oifname "tun0" accept; udp dport 1194 accept`)},
		{"an exception for one user", true, native(`policy drop; oifname "tun0" accept; meta skuid 7 accept`)},
		{"no tunnel", false, native(`policy drop; oifname "lo" accept; udp dport 53 accept`)},
		{"any link but the uplink", false, native(`policy drop; oifname != "uplink" accept; udp dport 53 accept`)},
		{"a tunnel to another site", false, native(`policy drop; oifname "office" accept; udp dport 53 accept`)},
		{"a host that may browse", false, native(`policy drop; oifname "wg0" accept; tcp dport { 22, 443 } accept`)},
		{"a pattern for a tunnel to another site", false, native(`policy drop; oifname "off*" accept; udp dport 53 accept`)},
		{"a pattern for a VPN that has yet to start", true, native(`policy drop; oifname "tun*" accept; udp dport 1194 accept`)},
		{"Tailscale before it starts", false, native(`policy drop; oifname "tailscale0" accept; udp dport 53 accept`)},
		{"a host that may browse from its address", false,
			native(`policy drop; oifname "wg0" accept; ip saddr ` + v4.host + ` tcp sport 1024-65535 tcp dport 443 accept`)},
		{"one source port", true, native(`policy drop; oifname "wg0" accept; tcp sport 1194 tcp dport 443 accept`)},
		{"ufw on a host that may browse", false, ufw("-o wg0", "-p tcp -m multiport --dports 22,443")},
		{"ufw with clients' source ports", false, ufw("-o wg0", "-p tcp --sport 1024:65535 --dport 443")},
		{"ufw before its VPN starts", true, ufw("-o wg0", "-p udp --dport 51820")},
		{"a last denial on a host that may browse", false,
			ufw("-o wg0", "-p tcp --dport 443") + "; iptables-nft -A OUTPUT -m state --state NEW -j REJECT"},
		{"an exception from this LAN to itself", false, "iptables-nft -A OUTPUT -s 192.0.2.0/24 -d 192.0.2.0/24 -j ACCEPT;" + wgQuick},
		{"an exception for another source", true, "iptables-nft -A OUTPUT -s 192.0.2.77 -j ACCEPT;" + wgQuick},
		{"no IPv6 outside the VPN", false, native(`meta nfproto ipv6 oifname != "wg0" reject`)},
		{"one user kept to a VPN", false, "iptables-nft -A OUTPUT ! -o wg0 -m owner --uid-owner 7 -j REJECT"},
		{"an exception for another LAN", true, "iptables-nft -A OUTPUT ! -o wg0 ! -d 192.168.0.0/16 " + notOfVPN},
		{"an exception for this LAN", false, "iptables-nft -A OUTPUT ! -o wg0 ! -d 192.0.2.0/24 " + notOfVPN},
		{"an exception for the containers", false, "iptables-nft -A OUTPUT -s 10.89.0.0/24 -j ACCEPT;" + wgQuick},
		{"a return before the denial", false, native(`jump vpn; }; chain vpn { ip daddr 192.0.2.0/24 return; oifname != "wg0" reject`)},
		{"a return from another chain", true, native(`jump log_it; oifname != "wg0" reject; }; chain log_it { ip daddr 192.0.2.0/24 return`)},
		{"an accept before FORWARD's drop", false, "iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -d 192.0.2.0/24 -j ACCEPT;" + wgQuick},
		{"this LAN in iptables-legacy", false, "iptables-legacy -A OUTPUT ! -o wg0 ! -d 192.0.2.0/24 " + notOfVPN},
	} {
		t.Log(row.name)
		h.Sh("nft flush ruleset; %s", row.script)
		h.Cleat("repair")
		p.wantConfined(row.confined, v4)
	}
}

func TestDoctorNamesANetworkThatPassesTheHostsKillSwitch(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.iptables("-A OUTPUT -p 58 -j ACCEPT", "-A OUTPUT ! -o wg0 "+notOfVPN)
	// Docker sets this policy, and may do so for IPv4 alone.
	h.iptablesFor(v4, "-P FORWARD DROP")
	p := h.start("a", network{native: true})
	p.wantConfined(true, v4)
	p.wantConfined(true, v6)
	h.start("b", network{number: 1, link: keys{"ipMasq": false}})
	expect.Contains(t, h.Cleat("doctor --conf-dir /run/none || true"), "does not masquerade network net1")
}
