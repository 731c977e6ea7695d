package firewall

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// onSecond and secondRouter are the ends of the host's second uplink.
var (
	onSecond     = map[family]string{v4: "203.0.113.1", v6: "2001:db8:2::1"}
	secondRouter = map[family]string{v4: "203.0.113.2", v6: "2001:db8:2::2"}
)

// bySource is the rule that makes the host's own services answer there.
const bySource = "$ip rule add pref 100 from $own lookup 200"

// inEachFamily runs a script with $ip, and with $own and $router of the second uplink.
func (h *host) inEachFamily(script string) {
	h.t.Helper()
	for _, f := range dualStack {
		h.Sh("ip='ip -%s' own=%s router=%s; %s", f.name[3:], onSecond[f], secondRouter[f], script)
	}
}

// plugSecondUplink returns the machine behind it, whose clients have the far addresses. Only table 200 leads there.
func (h *host) plugSecondUplink() *nettest.Container {
	h.t.Helper()
	h.Serve("host", 22)
	router := h.NewContainer("router")
	h.Sh(`ip link add second type veth peer name eth0 netns router; echo 0 >/proc/sys/net/ipv6/conf/second/accept_dad
		ip addr add %s/24 dev second; ip addr add %s/64 dev second nodad; ip link set second up`, onSecond[v4], onSecond[v6])
	router.Sh(`echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 up
		ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad`, secondRouter[v4], secondRouter[v6])
	for _, f := range dualStack {
		addAddress(router.Namespace, "eth0", f.far)
		router.Sh("ip route add %s dev eth0 src %s", onSecond[f], f.far)
	}
	h.inEachFamily("$ip route add default via $router table 200")
	for _, f := range dualStack {
		nettest.Eventually(h.t, "the second uplink", func() bool {
			return strings.Contains(h.Sh("ip link show second"), "state UP") && strings.Contains(router.Sh("ip route get %s", onSecond[f]), f.far)
		})
	}
	return router
}

func (p *pod) answersOnSecond(router *nettest.Container, port int) {
	p.host.t.Helper()
	for _, f := range dualStack {
		wantSource(p.host.t, router.Reaches(p.ID, onSecond[f], port), f.far)
		if reply, err := router.Fetch("udp", onSecond[f], port, 10*time.Second); reply.Name != p.ID {
			p.host.t.Errorf("UDP to %s port %d: %v", onSecond[f], port, err)
		}
	}
}

// markRules lists the routing rules for marks, and the links whose rp_filter goes by marks.
func (h *host) markRules() string {
	h.t.Helper()
	return h.Sh("{ ip rule; ip -6 rule; } | sed -n /fwmark/p; grep -l 1 /proc/sys/net/ipv4/conf/*/src_valid_mark || true")
}

func TestPortsAnswerOnASecondUplink(t *testing.T) {
	inEachCase(t, bridgeNetfilter, func(t *testing.T, h *host, on bool) {
		h.bridgeNetfilter(on)
		router := h.plugSecondUplink()
		h.Sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
		bridged := h.start("a", network{}, tcp(8080), udp(8080))
		if rules := h.Rules() + h.markRules(); strings.Contains(strings.ToLower(rules), "uplinks") || h.markRules() != "" {
			t.Fatalf("a host that does not route by source has rules for it:\n%s", rules)
		}
		h.inEachFamily(bySource)
		// The first is firewalld's reverse path filter. Nobody is to see a mark after routing.
		h.Sh(`nft 'table inet house {
			chain before { type filter hook prerouting priority 10; iifname "second" ip6 saddr %s meta l4proto { tcp, udp } fib saddr . mark . iif oif missing drop; }
			chain after { type filter hook forward priority 0; meta mark & 0x1fff != 0 drop; }
		}'`, v6.far)
		routed := h.start("b", network{number: 1, link: keys{"type": "ptp"}}, tcp(8081).through(8082, 80), udp(8081))
		h.wantRulesIn(h.driver)
		for port, p := range map[int]*pod{8080: bridged, 8081: routed} {
			p.answersOnSecond(router, port)
			for _, f := range dualStack {
				// Table 200 has no route to these clients, which do not come by that link.
				h.Outside.Reaches(p.ID, f.host, port)
				h.Outside.Sh("ip route replace %s via %s", onSecond[f], f.host)
				h.Outside.Reaches(p.ID, onSecond[f], port)
				bridged.Reaches(p.ID, onSecond[f], port)
				h.Reaches(p.ID, onSecond[f], port)
			}
			if err := p.run("CHECK"); err != nil {
				t.Error(err)
			}
		}
		h.del(bridged)
		routed.answersOnSecond(router, 8081)
		h.del(routed)
		if h.wantNothingLeft(); h.markRules() != "" {
			t.Errorf("DEL has left %s", h.markRules())
		}
	})
}

// A reply goes into a VPN exactly if that of the host's own service does.
func TestRepliesOnASecondUplinkFollowTheHostsOwn(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		rules   string
		answers bool
	}{
		"before Tailscale": {bySource + "\n" + vpns["Tailscale"], true},
		"before wg-quick":  {vpns["wg-quick and Mullvad"] + "\n" + bySource, true},
		"after wg-quick":   {bySource + "\n" + vpns["wg-quick and Mullvad"], false},
		"after a VPN":      {"$ip rule add pref 100 lookup 52\n" + bySource, false},
		"an empty table":   {"$ip rule add pref 100 from $own lookup 201; $ip rule add pref 101 lookup 52", false},
		"a refusal first":  {"$ip rule add pref 90 from $own prohibit\n" + bySource, false},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			router := h.plugSecondUplink()
			h.connectVPN("")
			h.inEachFamily(row.rules)
			// wg-quick does this to all UDP.
			h.Sh("nft 'table inet wg { chain restore { type filter hook prerouting priority -150; meta l4proto udp meta mark set ct mark; }; }'")
			h.Sh(`nft 'table inet house { chain out { type filter hook forward priority 0; oifname { "uplink", "second" } counter; }; }'`)
			p := h.start("a", network{native: true}, tcp(8080), udp(8080))
			for _, f := range dualStack {
				if row.answers {
					router.Reaches("host", onSecond[f], 22)
					wantSource(t, p.Reaches("exit", f.far, 80), inVPN[f])
				} else {
					router.CannotReach(onSecond[f], 22)
					router.CannotReach(onSecond[f], 8080)
				}
			}
			if counted := h.Sh("nft list table inet house"); !strings.Contains(counted, "packets 0 ") {
				t.Errorf("packets went round the VPN:\n%s", counted)
			} else if row.answers {
				p.answersOnSecond(router, 8080)
			}
		})
	}
}

func TestLaterRulesStillRefuseClientsOfASecondUplink(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	router := h.plugSecondUplink()
	h.inEachFamily(bySource)
	p := h.start("a", network{native: true}, tcp(8080), udp(8080))
	p.answersOnSecond(router, 8080)
	for _, f := range dualStack {
		h.Sh("ip -%s rule add pref 1000 from %s prohibit", f.name[3:], f.far)
		router.CannotReach(onSecond[f], 8080)
	}
}

func TestSecondUplinkYieldsToOthersMarks(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, h *host) {
		router := h.plugSecondUplink()
		// These take every odd mark, and one with a high bit, for a table that drops all.
		h.inEachFamily(bySource + `; $ip route add blackhole default table 9
			$ip rule add pref 50 fwmark 1/1 lookup 9; $ip rule add pref 50 fwmark 0x20000/0x20000 lookup 9`)
		p := h.start("a", network{}, tcp(8080), udp(8080))
		const marking = `nft 'table inet house; delete table inet house; table inet house {
			chain before { type filter hook prerouting priority -200; iifname "br0" tcp sport 80 meta mark set %#x; }
			chain after { type filter hook forward priority 0; iifname "br0" tcp sport 80 meta mark != %#[1]x drop; }
		}'`
		// No routing rule reads this bit, which is one of Calico's. It must outlast Cleat's mark.
		h.Sh(marking, 0x40000)
		p.answersOnSecond(router, 8080)
		h.Sh(marking, 0x20000)
		for _, f := range dualStack {
			router.CannotReach(onSecond[f], 8080)
		}
	})
}

func TestAgentFollowsRulesForSourceAddresses(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	router := h.plugSecondUplink()
	p := h.start("a", network{native: true}, tcp(8080), udp(8080))
	agent := h.StartAgent("--standalone").Await()
	const whole = 4 // Two rules in each family.
	await := func(want int) {
		t.Helper()
		nettest.Eventually(t, fmt.Sprint(want, " routing rules"), func() bool {
			return strings.Count(h.markRules(), "fwmark") == want && strings.Contains(h.Rules(), "uplinks") == (want > 0)
		})
	}
	h.inEachFamily(bySource)
	await(whole)
	h.Sh("ip rule del pref 100 from 10.89.0.0/24 lookup 200")
	await(whole)
	h.inEachFamily("$ip rule del from $own lookup 200")
	await(0)

	agent.Stop()
	h.inEachFamily(bySource)
	h.Cleat("repair")
	// A saved ruleset brings the chains back as they were.
	h.Sh("{ echo flush ruleset; nft list ruleset; } >/run/saved; nft -f /run/saved")
	p.answersOnSecond(router, 8080)
	h.Sh("rm -r /var/lib/cni/cleat /run/cleat")
	h.Cleat(fmt.Sprintf("uninstall --force --bin-dir %s --conf-dir %[1]s", t.TempDir()))
	await(0)
}

// Calico accepts all established traffic at the top of that chain, and moves its rule back there if another comes first.
func TestPortsAnswerOnASecondUplinkDespiteAnAcceptInMangle(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, h *host) {
		router := h.plugSecondUplink()
		h.inEachFamily(bySource)
		p := h.start("a", network{}, tcp(8080), udp(8080))
		h.iptables("-t mangle -N cali", "-t mangle -A cali -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT", "-t mangle -I PREROUTING -j cali")
		h.Cleat("repair")
		other := h.start("b", network{portmap: keys{"backend": "nftables"}}, tcp(8081), udp(8081))
		other.answersOnSecond(router, 8081)
		h.del(other)
		h.Sh("nft 'table inet house { chain after { type filter hook forward priority 0; meta mark & 0x1fff != 0 drop; }; }'")
		p.answersOnSecond(router, 8080)
		p.must("CHECK")
		h.del(p)
		h.wantNothingLeft()
	})
}

func TestAnAcceptInMangleOnAnOldKernel(t *testing.T) {
	t.Parallel()
	h := newHost(t, legacy)
	h.Env = []string{"CLEAT_WITHOUT=inet-nat"}
	router := h.plugSecondUplink()
	h.inEachFamily(bySource)
	h.iptables("-t mangle -A PREROUTING -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT")
	h.start("a", network{}, tcp(8080), udp(8080)).answersOnSecond(router, 8080)
	for without, warns := range map[string]bool{"inet-nat": false, "nftables": true} {
		h.Env = []string{"CLEAT_WITHOUT=" + without}
		if said := h.Cleat("doctor --conf-dir /run/none || true"); strings.Contains(said, "mangle PREROUTING of") != warns {
			t.Errorf("without %s, the doctor says:\n%s", without, said)
		}
	}
}

func TestSecondUplinkWithStrictFilterBesideTailscale(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	router := h.plugSecondUplink()
	h.Sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
	h.inEachFamily(bySource + "\n" + vpns["Tailscale"])
	p := h.start("a", network{native: true}, tcp(8080), udp(8080))
	p.answersOnSecond(router, 8080)
	// With a transparent proxy's rule, the setting would make its packets' sources look local.
	h.Sh("ip rule add pref 9 fwmark 0x200/0xf00 lookup 2004")
	if h.Cleat("repair"); strings.Contains(h.markRules(), "src_valid_mark") {
		t.Errorf("another program routes by marks, and yet:\n%s", h.markRules())
	}
}

func TestPortsAnswerOnASecondUplinkDespiteOthersConnectionMarks(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		router := h.plugSecondUplink()
		h.inEachFamily(bySource)
		p := h.start("a", network{native: true}, tcp(8080), udp(8080))
		const native = "nft 'table inet house { chain marks { type filter hook %s; }; }'"
		for name, load := range map[string]func(){
			"saved after routing": func() {
				h.iptables("-t mangle -A PREROUTING -j CONNMARK --restore-mark", "-t mangle -A POSTROUTING -j CONNMARK --save-mark")
			},
			"saved by nft": func() { h.Sh(native, "forward priority 0; ct mark set meta mark") },
			"set first":    func() { h.Sh(native, "prerouting priority -150; ct mark set 7") },
		} {
			t.Log(name)
			h.flush()
			load()
			h.Sh("nft 'table inet watch { chain after { type filter hook forward priority 0; meta mark & 0x1fff != 0 drop; }; }'")
			h.Cleat("repair")
			p.answersOnSecond(router, 8080)
		}
		// A client on the other uplink is still answered there.
		h.Outside.Sh("ip route replace %s via %s", onSecond[v4], v4.host)
		h.Outside.Reaches("a", onSecond[v4], 8080)
		h.del(p)
		h.wantNothingLeft()
	})
}

// kube-network-policies gives the label 100 to every connection that it allows, and the name wan0 hashes to that label.
func TestAnotherProgramsLabelSendsNoReplyToASecondUplink(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	router := h.plugSecondUplink()
	const service = "198.18.0.1"
	h.Sh("ip link add wan0 up type bridge; ip rule add pref 100 from %s lookup 200", service)
	addAddress(h.Namespace, "wan0", service)
	router.Sh("ip route add %s via %s src %s", service, onSecond[v4], v4.far)
	h.Sh("nft 'table inet policies { chain allow { type filter hook postrouting priority 95; ct state new ct label set 100; }; }'")
	h.start("a", network{native: true}, tcp(8080))
	router.Reaches("a", service, 8080)
	h.Outside.Reaches("a", v4.host, 8080)
}

func TestDoctorNamesOverwrittenMarksWithoutNftables(t *testing.T) {
	t.Parallel()
	h := newHost(t, legacy)
	h.plugSecondUplink()
	h.inEachFamily(bySource)
	h.iptables("-t mangle -A POSTROUTING -j CONNMARK --save-mark")
	h.start("a", network{native: true}, tcp(8080))
	for without, warns := range map[string]bool{"": false, "nftables": true} {
		h.Env = []string{"CLEAT_WITHOUT=" + without}
		if said := h.Cleat("doctor --conf-dir /run/none || true"); strings.Contains(said, "overwrites connection marks") != warns {
			t.Errorf("without %q, the doctor says:\n%s", without, said)
		}
	}
}

// The filter may go by marks unless a packet can arrive on the uplink with a mark that is routed elsewhere.
func TestSecondUplinkWithStrictFilterBesideOthersMarks(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	router := h.plugSecondUplink()
	h.inEachFamily(bySource)
	h.Sh(`echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
		ip rule add pref 50 fwmark 0x10000 lookup 9; ip route add local default dev lo table 9
		ip rule add pref 51 fwmark 0x20000 lookup 200`)
	h.start("a", network{native: true}, tcp(8080))
	const native = "nft 'table ip house { chain marks { type filter hook prerouting priority -150; %s; }; }'"
	const proxy = "-p tcp --dport 80 -j TPROXY --on-port 3129 --tproxy-mark 0x10000"
	for _, row := range []struct {
		rules string
		safe  bool
	}{
		{"iptables-nft -t mangle -A OUTPUT -p udp -j MARK --set-mark 0x10000; iptables-nft -t mangle -A PREROUTING -j CONNMARK --restore-mark", true},
		{"iptables-legacy -t mangle -N proxy; iptables-legacy -t mangle -A PREROUTING -i lan+ -j proxy; iptables-legacy -t mangle -A proxy " + proxy, true},
		{fmt.Sprintf(native, `iifname { "lan0", "lan1" } meta mark set 0x10000; meta mark set ct mark`), true},
		{fmt.Sprintf(native, `tcp dport 22 meta mark set 0x20000`), true},
		{fmt.Sprintf(native, `tcp dport 22 meta mark set meta mark | 0x10000`), false},
		{"iptables-legacy -t mangle -A PREROUTING " + proxy, false},
		{"iptables-nft -t mangle -A PREROUTING -i second " + proxy, false},
	} {
		t.Log(row.rules)
		h.flush()
		h.Sh("%s", row.rules)
		h.Cleat("repair")
		if set := strings.Contains(h.markRules(), "src_valid_mark"); set != row.safe {
			t.Errorf("src_valid_mark is set: %t", set)
		} else if row.safe {
			router.Reaches("a", onSecond[v4], 8080)
		}
		router.Reaches("host", onSecond[v4], 22)
	}
}

func TestPortsAnswerOnAnAddressThatIsNotOnItsUplink(t *testing.T) {
	inEachCase(t, map[string]string{"the loopback": "lo", "another link": "other"}, func(t *testing.T, h *host, holder string) {
		router := h.plugSecondUplink()
		h.Sh("ip link add other up type bridge; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
		router.Sh("echo 2 >/proc/sys/net/ipv4/conf/eth0/arp_announce") // The strict filter would drop ARP from a far address.
		service := map[family]string{v4: "198.18.0.1", v6: "2001:db8:18::1"}
		for f, addr := range service {
			addAddress(h.Namespace, holder, addr)
			h.Sh("ip -%s rule add pref 100 from %s lookup 200", f.name[3:], addr)
			router.Sh("ip route add %s via %s src %s", addr, onSecond[f], f.far)
		}
		p := h.start("a", network{native: true}, tcp(8080))
		for f, addr := range service {
			router.Reaches("host", addr, 22)
			wantSource(t, router.Reaches("a", addr, 8080), f.far)
			h.Reaches("a", addr, 8080)
			p.Reaches("a", addr, 8080)
		}
		h.del(p)
		if h.wantNothingLeft(); h.markRules() != "" {
			t.Errorf("DEL has left %s", h.markRules())
		}
	})
}
