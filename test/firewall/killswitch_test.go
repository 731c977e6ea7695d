package firewall

import (
	"strings"
	"testing"
)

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
				h.outside.Reaches("a", f.host, 8080)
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
