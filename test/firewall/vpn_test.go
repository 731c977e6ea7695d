package firewall

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// vpns are the routing rules that each program adds. $ip is the program for a family. All use table 52 here.
var vpns = map[string]string{
	"Tailscale": `$ip rule add pref 5210 fwmark 0x80000/0xff0000 lookup main; $ip rule add pref 5250 fwmark 0x80000/0xff0000 unreachable
		$ip rule add pref 5270 lookup 52`,
	"wg-quick and Mullvad": "$ip rule add not fwmark 51820 lookup 52; $ip rule add lookup main suppress_prefixlength 0",
	"no priority":          "$ip rule add not fwmark 51820 lookup 52",
	"first of all":         "$ip rule add pref 1 lookup 52",
}

// inVPN is the host's address in the tunnel.
var inVPN = map[family]string{v4: "100.64.0.1", v6: "fd7a::1"}

// connectVPN leads all through the link vpn0 to a machine that it returns, which serves port 80 as "exit" on the far addresses.
func (h *host) connectVPN(rules string) *nettest.Container {
	h.t.Helper()
	exit := h.NewContainer("exit")
	exit.Serve("exit", 80)
	// Both ends have one MAC address, so that they need no neighbours, like a tunnel's.
	h.Sh("ip link add vpn0 address 02:00:00:00:00:52 arp off up type veth peer name eth0 address 02:00:00:00:00:52 netns exit")
	exit.Sh("ip link set eth0 arp off up")
	for _, f := range dualStack {
		exit.Sh("ip addr add %s dev eth0 %s; ip route add %s dev eth0", f.far, map[family]string{v6: "nodad"}[f], inVPN[f])
		h.Sh("ip='ip -%s'; $ip addr add %s dev vpn0 %s; $ip route add default dev vpn0 table 52\n%s", f.name[3:], inVPN[f], map[family]string{v6: "nodad"}[f], rules)
	}
	return exit
}

// policyRouting lists the rules and the VPN's routes and settings.
func (h *host) policyRouting() string {
	h.t.Helper()
	return h.Sh("ip rule; ip -6 rule; ip route show table 52; ip -6 route show table 52; tc qdisc show dev vpn0; cat /proc/sys/net/ipv4/conf/vpn0/route_localnet")
}

func (h *host) steeringRoutes() string {
	h.t.Helper()
	return h.Sh("ip route show table all | grep 'table %d' || true", link.SteeringTable)
}

// withoutSteering drops Cleat's rules from a listing.
func withoutSteering(listing string) (rest string) {
	for line := range strings.Lines(listing) {
		if !strings.Contains(line, fmt.Sprint(link.SteeringTable)) {
			rest += line
		}
	}
	return rest
}

// routedNetworks has a network of each kind that the host routes to.
var routedNetworks = []network{
	{number: 0}, {number: 1, native: true}, {number: 2, link: keys{"type": "ptp"}},
}

func (p *pod) worksThroughVPN(exit *nettest.Container, port int) {
	p.host.t.Helper()
	for _, f := range dualStack {
		wantSource(p.host.t, p.Reaches("exit", f.far, 80), inVPN[f])
		wantSource(p.host.t, exit.Reaches(p.ID, inVPN[f], port), f.far)
		p.host.Reaches(p.ID, p.addr(f), 80)
	}
	p.host.Reaches(p.ID, "127.0.0.1", port)
}

func TestContainersWorkBehindAVPN(t *testing.T) {
	t.Parallel()
	for name, rules := range vpns {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.Sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
			var pods []*pod
			for i, n := range routedNetworks {
				pods = append(pods, h.start(fmt.Sprint("early", i), n, tcp(8000+len(pods))))
			}
			if rules := h.Sh("ip rule; ip -6 rule"); rules != withoutSteering(rules) || h.steeringRoutes() != "" {
				t.Fatalf("a host with no VPN has routing rules or routes of Cleat's:\n%s", rules)
			}
			exit := h.connectVPN(rules)
			before := h.policyRouting()
			if err := pods[0].run("CHECK"); strings.Contains(rules, "suppress") && err != nil {
				t.Errorf("this VPN leaves containers alone, and yet: %v", err)
			} else if !strings.Contains(rules, "suppress") {
				nettest.Repaired(t, err, "to another table first")
			}
			pods[0].worksThroughVPN(exit, 8000)
			// The next ADD is to be the first that meets the VPN.
			h.Sh("for ip in 'ip -4' 'ip -6'; do $ip rule del lookup %d || true; done", link.SteeringTable)
			for i, n := range routedNetworks {
				pods = append(pods, h.start(fmt.Sprint("late", i), n, tcp(8000+len(pods))))
			}
			for i, p := range pods {
				p.worksThroughVPN(exit, 8000+i)
				p.Reaches(pods[0].ID, pods[0].addr(v6), 80)
			}
			if now := withoutSteering(h.policyRouting()); now != before {
				t.Errorf("the VPN has changed from\n%s\nto\n%s", before, now)
			}
			h.del(pods...)
			if left := h.steeringRoutes(); left != "" {
				t.Errorf("DEL has left %s", left)
			}
			h.Cleat("uninstall --force --bin-dir " + t.TempDir() + " --conf-dir " + t.TempDir())
			if now := h.policyRouting(); now != before {
				t.Errorf("uninstall has left\n%s", now)
			}
		})
	}
}

// The containers are on the LAN here, whose other machines the VPN keeps for itself, as Tailscale does.
func TestOnlyContainersGoRoundTheVPN(t *testing.T) {
	t.Parallel()
	for name, gateway := range map[string]bool{"Cleat's gateway": true, "the administrator's": false} {
		parallel(t, name, func(t *testing.T) {
			h, n := newHost(t, nft), network{link: keys{"isGateway": gateway}}
			h.Sh(`ip link add br0 up type bridge; echo 0 >/proc/sys/net/ipv6/conf/br0/accept_dad; ip addr add 10.1.0.1/24 dev br0
				ip addr add %s/24 dev br0; ip addr add %s/64 dev br0 nodad`, n.gateway(v4), n.gateway(v6))
			h.connectVPN(vpns["Tailscale"])
			h.Sh("ip route add %s dev vpn0 table 52; ip route add %s dev vpn0 table 52", n.subnet(v4), n.subnet(v6))
			p := h.start("a", n, tcp(8080))
			wantVPN := func(addresses ...string) {
				t.Helper()
				for _, addr := range addresses {
					if route := h.Sh("ip route get %s", addr); !strings.Contains(route, "dev vpn0") {
						t.Errorf("this goes round the VPN: %s", route)
					}
				}
			}
			for _, f := range dualStack {
				wantSource(t, h.Reaches("a", p.addr(f), 80), n.gateway(f))
				wantVPN(n.gateway(f)+"0", f.outside, f.far)
			}
			h.Reaches("a", "127.0.0.1", 8080)
			// systemd-networkd, if it has the bridge, deletes the routes of every other protocol when it restarts.
			if routes := h.steeringRoutes(); strings.Count(routes, "proto kernel") != len(dualStack) {
				t.Errorf("Cleat's routes are:\n%s", routes)
			}
			// With the bridge down, the main table would send these out of the uplink.
			h.Sh("ip link set br0 down")
			wantVPN(p.addr(v4), p.addr(v6))
		})
	}
}

func TestSteeringFollowsTheHostsRules(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.connectVPN("$ip rule add pref 100 fwmark 1 lookup 52")
	p := h.start("a", network{native: true})
	own := func() string {
		return h.Sh("ip rule | awk '/lookup %d/ {print $1, $3}' | xargs", link.SteeringTable)
	}
	for _, step := range []struct{ script, want string }{
		{"", ""},
		{"ip rule add pref 150 to 172.16.0.0/12 lookup 52", ""},
		{"ip rule add pref 200 from 192.0.2.1 lookup 52", "199: 192.0.2.1"},
		{"ip rule add pref 200 lookup 53", "199: all"},
		{"ip rule del pref 200 lookup 53", "199: all"},
		{"ip rule add pref 300 to 10.0.0.0/8 lookup 52", "199: all 299: all"},
		{"ip rule del pref 200; ip rule del pref 300", ""},
	} {
		h.Sh("%s", step.script)
		if h.Cleat("repair"); own() != step.want {
			t.Fatalf("after %q, Cleat's rules are %q, want %q", step.script, own(), step.want)
		}
		h.Reaches("a", p.addr(v4), 80)
		if route := h.Sh("ip route get %s mark 1", p.addr(v4)); !strings.Contains(route, "vpn0") {
			t.Errorf("a rule for marked packets is overruled: %s", route)
		}
	}
	h.Sh("for record in /var/lib/cni/cleat/attachments/*; do echo corrupt >$record; done")
	if h.del(p); h.steeringRoutes() != "" {
		t.Errorf("DEL with a corrupt record has left %s", h.steeringRoutes())
	}
}

// The VPN's table takes all but the LAN, or nothing. Either way the later rule holds.
func TestRulesAfterTheVPNsStayInForce(t *testing.T) {
	t.Parallel()
	for name, routes := range map[string]string{"exit node": "true", "no exit node": "$ip route del default table 52"} {
		parallel(t, name, func(t *testing.T) {
			h, n := newHost(t, nft), network{native: true}
			h.connectVPN(vpns["Tailscale"] + "; $ip route add default dev uplink table 7\n" + routes)
			each := func(script string) {
				t.Helper()
				for _, f := range dualStack {
					h.Sh("ip='ip -%s' subnet=%s outside=%s\n%s", f.name[3:], n.subnet(f), f.outside, script)
				}
			}
			each("$ip route add throw $outside table 52; $ip rule add pref 6000 to $subnet ipproto tcp dport 81 prohibit")
			h.routeFromOutside(n)
			p := h.start("a", n)
			p.Serve("closed", 81)
			for _, f := range dualStack {
				h.Reaches("a", p.addr(f), 80)
				h.CannotReach(p.addr(f), 81)
			}
			for _, step := range []struct {
				rules                 string
				fromHost, fromOutside bool
			}{
				{"$ip rule add pref 5271 to $subnet iif uplink blackhole", true, false},
				{"$ip rule add pref 5300 to $subnet iif lo uidrange 0-0 lookup 7", false, true},
				{"$ip rule add pref 5300 from $outside lookup main; $ip rule add pref 5301 to $subnet prohibit", false, true},
				// No goto may pass a rule that shares the priority of Cleat's.
				{"$ip rule add pref 5269 from $outside prohibit; $ip rule add pref 5300 iif uplink prohibit", true, false},
				{"$ip rule add pref 5300 to $outside lookup main; $ip rule add pref 5301 unreachable", true, true},
			} {
				each(step.rules)
				h.Cleat("repair")
				rules := h.Sh("ip rule; ip -6 rule")
				for _, f := range dualStack {
					for from, reaches := range map[*nettest.Namespace]bool{h.Namespace: step.fromHost, h.Outside.Namespace: step.fromOutside} {
						if reaches {
							from.Reaches("a", p.addr(f), 80)
						} else {
							from.CannotReach(p.addr(f), 80)
						}
					}
				}
				if h.Cleat("repair"); h.Sh("ip rule; ip -6 rule") != rules {
					t.Fatalf("a second repair has changed\n%s\nto\n%s", rules, h.Sh("ip rule; ip -6 rule"))
				}
				each(strings.ReplaceAll(step.rules, " add ", " del "))
			}
			each("$ip rule del pref 5270")
			if h.Cleat("repair"); strings.Contains(h.policyRouting(), fmt.Sprint(link.SteeringTable)) {
				t.Errorf("the VPN is gone, and Cleat has left\n%s", h.policyRouting())
			}
			each("$ip rule add pref 5270 lookup 52")
			before := h.policyRouting()
			h.Cleat("repair")
			h.del(p)
			if h.Cleat("uninstall --force --bin-dir " + t.TempDir() + " --conf-dir " + t.TempDir()); h.policyRouting() != before {
				t.Errorf("uninstall has left\n%s", h.policyRouting())
			}
		})
	}
}

// The firewall's rules for a second uplink name Cleat's table too, and calls at once must not undo each other's work.
func TestSteeringRulesSettle(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	router := h.plugSecondUplink()
	h.inEachFamily(bySource + "; $ip rule add pref 50 lookup 52; $ip rule add pref 60 iif guest0 prohibit")
	var pods []*pod
	for i := range 4 {
		pods = append(pods, h.newPod(fmt.Sprint("pod", i), network{native: true}, tcp(8080+i), udp(8080+i)))
	}
	var calls sync.WaitGroup
	for _, p := range pods {
		calls.Go(func() {
			if err := p.run("ADD"); err != nil {
				t.Error(err)
			}
		})
	}
	calls.Wait()
	rules := h.Sh("ip rule; ip -6 rule")
	if strings.Count(rules, "goto") != len(dualStack) || strings.Count(rules, "49:") != len(dualStack) {
		t.Errorf("want one exemption and one rule at 49 in each family:\n%s", rules)
	}
	if h.Cleat("repair"); h.Sh("ip rule; ip -6 rule") != rules {
		t.Errorf("a repair has changed\n%s\nto\n%s", rules, h.Sh("ip rule; ip -6 rule"))
	}
	h.wantNoEvent("put back")
	pods[0].answersOnSecond(router, 8080)
}

// The kernel ignores a goto whose target is gone. No agent runs here, so Cleat's rules outlast the VPN's.
func TestRulesAfterTheVPNsStayInForceWhenItStops(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	h.inEachFamily("$ip rule add pref 5270 lookup 52; $ip rule add pref 6000 ipproto tcp dport 81 prohibit")
	p := h.start("a", n)
	p.Serve("closed", 81)
	for _, step := range []string{"del", "add", "del"} {
		h.inEachFamily("$ip rule " + step + " pref 5270 lookup 52")
		for _, f := range dualStack {
			h.Reaches("a", p.addr(f), 80)
			h.CannotReach(p.addr(f), 81)
		}
	}
	if h.Cleat("repair"); strings.Contains(h.Sh("ip rule; ip -6 rule"), fmt.Sprint(link.SteeringTable)) {
		t.Errorf("the VPN is gone, and Cleat has left\n%s", h.Sh("ip rule; ip -6 rule"))
	}
}
