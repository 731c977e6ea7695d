package firewall

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestSNAT(t *testing.T) {
	type row struct {
		keys               keys
		neighbour, outside bool
	}
	inEachCase(t, map[string]row{
		"default":              {nil, true, false},
		"off":                  {keys{"snat": false}, false, false},
		"masqAll":              {keys{"masqAll": true}, true, true},
		"masqAll without snat": {keys{"snat": false, "masqAll": true}, false, false},
	}, func(t *testing.T, h *host, masquerades row) {
		h.bridgeNetfilter(true) // Or else a reply within the bridge is not translated back.
		n := network{portmap: masquerades.keys}
		server, neighbour := h.start("server", n, tcp(8080)), h.start("neighbour", n)
		for _, f := range dualStack {
			source := func(masqueraded bool, own string) string {
				return map[bool]string{true: n.gateway(f), false: own}[masqueraded]
			}
			wantSource(t, h.Outside.Reaches("server", f.host, 8080), source(masquerades.outside, f.outside))
			wantSource(t, neighbour.Reaches("server", f.host, 8080), source(masquerades.neighbour, neighbour.addr(f)))
		}
		if on := h.Sh("cat /proc/sys/net/ipv4/conf/br0/route_localnet") == "1"; on != masquerades.neighbour {
			t.Errorf("route_localnet = %t, want %t", on, masquerades.neighbour)
		}
		h.del(server, neighbour)
		h.wantNothingLeft()
	})
}

// requireMark refuses connections to port 80 that the host passes on without exactly this mark.
func (h *host) requireMark(mark uint32) {
	h.t.Helper()
	h.Sh(`nft 'add table inet witness
		add chain inet witness out { type filter hook postrouting priority 0; }
		add rule inet witness out tcp dport 80 tcp flags syn meta mark != %#x drop'`, mark)
}

func TestMarkMasqBit(t *testing.T) {
	type row struct {
		keys keys
		mark uint32
	}
	inEachCase(t, map[string]row{
		"default": {nil, 1 << 13},
		"lowest":  {keys{"markMasqBit": 0}, 1},
		"highest": {keys{"markMasqBit": 31}, 1 << 31},
	}, func(t *testing.T, h *host, want row) {
		n := network{portmap: want.keys}
		p := h.start("server", n, tcp(8080))
		// Another program's bit must survive.
		h.Sh(`nft 'add table inet other
			add chain inet other in { type filter hook prerouting priority -150; }
			add rule inet other in tcp dport 8080 meta mark set 0x80'`)
		h.requireMark(want.mark | 0x80)
		for _, f := range dualStack {
			wantSource(t, p.Reaches("server", f.host, 8080), n.gateway(f))
		}
	})
}

func TestExternalSetMarkChain(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		n := network{portmap: keys{"externalSetMarkChain": "KUBE-MARK-MASQ"}}
		early := h.newPod("early", n, tcp(8080))
		expect.Refused(t, early.run("ADD"), invalidConfig, "externalSetMarkChain", "KUBE-MARK-MASQ")
		h.del(early)
		h.wantNothingLeft()

		h.iptables("-t nat -N KUBE-MARK-MASQ", "-t nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000",
			"-t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE")
		p := h.start("server", n, tcp(8080))
		p.works(8080)
		h.requireMark(0x4000)
		for _, f := range dualStack {
			wantSource(t, p.Reaches("server", f.host, 8080), n.gateway(f))
		}
		h.Reaches("server", "127.0.0.1", 8080)
		h.del(p)
		h.wantNothingLeft()
		h.iptables("-t nat -C KUBE-MARK-MASQ -j MARK --or-mark 0x4000")

		// A flush takes the chain too. That must hold up neither healing nor DEL.
		again := h.start("again", n, tcp(8080))
		h.flush()
		other := h.start("other", network{number: 1})
		again.works(8080)
		h.flush()
		h.del(again, other)
		h.wantNothingLeft()
	})
}

func TestConditions(t *testing.T) {
	t.Parallel()
	// Each lets connections to the host's first address through, and none to its spare one.
	for name, row := range map[string]struct {
		drivers []driver
		words   func(family) []string
	}{
		"iptables":         {drivers, func(f family) []string { return []string{"-d", f.host} }},
		"iptables negated": {drivers, func(f family) []string { return []string{"!", "-d", f.spare} }},
		"iptables lists": {drivers, func(f family) []string {
			return []string{"-d", f.far + "," + f.host, "--source", f.far + "," + f.outside}
		}},
		"iptables comment": {drivers, func(f family) []string {
			return []string{"-d", f.host, "-m", "comment", "--comment", `it's "a\b" -j X`}
		}},
		"nft":     {[]driver{nft, legacy}, func(f family) []string { return []string{f.nft, "daddr", "!=", f.spare} }},
		"nft set": {[]driver{nft}, func(f family) []string { return []string{f.nft, "daddr", fmt.Sprintf("{ %s, %s }", f.far, f.host)} }},
	} {
		for _, d := range row.drivers {
			parallel(t, name+"/"+d.name, func(t *testing.T) {
				h := newHost(t, d)
				h.Serve("host", 8080)
				picky := h.start("picky", network{portmap: keys{"conditionsV4": row.words(v4), "conditionsV6": row.words(v6)}}, tcp(8080))
				plain := h.start("plain", network{number: 1}, tcp(8081))
				for _, f := range dualStack {
					addAddress(h.Namespace, "uplink", f.spare)
					h.Outside.Reaches("picky", f.host, 8080)
					h.Outside.Reaches("host", f.spare, 8080)
					h.Outside.Reaches("plain", f.spare, 8081)
				}
				picky.must("CHECK")
				h.wantNoEvent("put back")
				h.del(picky, plain)
				h.wantNothingLeft()
			})
		}
	}
}

func TestBackendOverridesTheHost(t *testing.T) {
	t.Parallel()
	for _, row := range []struct {
		host    driver
		backend string
		want    driver
	}{{legacy, "nftables", nft}, {legacy, "iptables", legacy}, {nft, "nftables", nft}, {nft, "iptables", iptablesNFT}} {
		parallel(t, row.backend+" on "+row.host.name, func(t *testing.T) {
			row.host.backend = row.backend
			h := newHost(t, row.host)
			p := h.start("a", network{withoutFirewall: true}, tcp(8080))
			p.works(8080)
			h.wantRulesIn(row.want)
		})
	}
}

func TestBadKeys(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	for i, row := range []struct {
		key string
		n   network
	}{
		{"backend", network{portmap: keys{"backend": "ebtables"}}},
		{"markMasqBit", network{portmap: keys{"markMasqBit": 32}}},
		{"markMasqBit", network{portmap: keys{"markMasqBit": 3, "externalSetMarkChain": "MARKER"}}},
		{"externalSetMarkChain", network{portmap: keys{"backend": "nftables", "externalSetMarkChain": "MARKER"}}},
		{"externalSetMarkChain", network{portmap: keys{"externalSetMarkChain": "TWO WORDS"}}},
		{"conditionsV4", network{portmap: keys{"backend": "nftables", "conditionsV4": []string{"-s", v4.far}}}},
		{"conditionsV6", network{portmap: keys{"backend": "iptables", "conditionsV6": []string{"ip6", "saddr", v6.far}}}},
		{"conditionsV4", network{portmap: keys{"conditionsV4": []string{"-s", v4.far + "\nCOMMIT"}}}},
		{"conditionsV4", network{portmap: keys{"conditionsV4": []string{"accept;"}}}},
		{"conditionsV4", network{portmap: keys{"conditionsV4": []string{"no", "such", "match"}}}},
		{"conditionsV4", network{portmap: keys{"conditionsV4": []string{"--no-such-option"}}}},
		{"conditionsV6", network{portmap: keys{"conditionsV6": []string{"-s", v4.far}}}},
		{"ingressPolicy", network{firewall: keys{"ingressPolicy": "closed"}}},
		{"iptablesAdminChainName", network{firewall: keys{"iptablesAdminChainName": "ACCEPT"}}},
		{"iptablesAdminChainName", network{firewall: keys{"iptablesAdminChainName": "CLEAT-FORWARD"}}},
	} {
		p := h.newPod(fmt.Sprint("pod", i), row.n, tcp(8080))
		err := p.run("ADD")
		t.Run(row.key, func(t *testing.T) { expect.Refused(t, err, invalidConfig, row.key) })
		h.del(p)
		h.wantNothingLeft()
	}
}
