package firewall

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// withTools runs fn while the host's /usr/sbin has only what a script puts
// there. The script finds the real programs in /run/sbin.
func (h *host) withTools(script string, fn func()) {
	h.t.Helper()
	h.Sh("mkdir -p /run/sbin; mount --bind /usr/sbin /run/sbin; mount -t tmpfs tmpfs /usr/sbin; cd /usr/sbin\n%s", script)
	fn()
	h.Sh("umount --lazy /usr/sbin /run/sbin")
}

// oldIPTables stands in for iptables 1.6.1: plain names, and a restore that
// knows neither --wait nor the lock, which its caller must therefore hold.
const oldIPTables = `for name in iptables ip6tables; do for verb in "" -save -restore; do
cat >$name$verb <<END
#!/bin/sh
case "\$*" in
--version) echo $name v1.6.1; exit ;;
--help) echo "Usage: $name$verb [-c] [-v] [-t] [-h] [-n]" >&2; exit 1 ;;
*-w*) echo "$name$verb: unrecognized option" >&2; exit 1 ;;
--noflush) if flock -n /run/xtables.lock true; then echo "nobody holds the lock" >&2; exit 1; fi ;;
esac
XTABLES_LOCKFILE=/run/ignored.lock exec /run/sbin/xtables-legacy-multi $name$verb "\$@"
END
chmod +x $name$verb
done; done`

func TestHostsWithOtherTools(t *testing.T) {
	t.Parallel()
	const plainNFT = "for name in iptables ip6tables; do for verb in '' -save -restore; do ln -s /run/sbin/xtables-nft-multi $name$verb; done; done"
	for name, row := range map[string]struct {
		host           driver
		tools, without string
		want           driver
	}{
		"none":                        {nft, "", "", nft},
		"none, and legacy rules":      {legacy, "", "", nft},
		"old":                         {legacy, oldIPTables, "", legacy},
		"old, on an old kernel":       {nft, oldIPTables, "inet-nat", legacy},
		"plain nft":                   {iptablesNFT, plainNFT, "", iptablesNFT},
		"plain nft, and legacy rules": {legacy, plainNFT, "", nft},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, row.host)
			h.Env = []string{"CLEAT_WITHOUT=" + row.without}
			p := h.newPod("a", network{}, tcp(8080))
			h.withTools(row.tools, func() { p.add().must("CHECK") })
			p.works(8080)
			h.wantRulesIn(row.want)
			h.withTools(row.tools, func() { h.del(p) })
			h.wantNothingLeft()
		})
	}
}

func TestNoDriverAtAll(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.Env = []string{"CLEAT_WITHOUT=inet-nat"}
	p := h.newPod("a", network{native: true}, tcp(8080))
	h.withTools("", func() {
		expect.Refused(t, p.run("ADD"), internalError, "Linux 5.2", "install iptables")
		h.del(p)
	})
	h.wantNothingLeft()
}

func TestDropThatNoToolCanOpen(t *testing.T) {
	t.Parallel()
	for name, n := range shapes {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			a, b, c := h.start("a", n, tcp(8080)), h.start("b", n), h.newPod("c", n)
			h.iptables("-P FORWARD DROP")
			h.withTools("", func() {
				expect.Refused(t, c.run("ADD"), internalError, "install iptables")
				h.del(c, a, b)
			})
			h.wantNothingLeft()
		})
	}
}

func TestListingsLoadAgain(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		h.bridgeNetfilter(true)
		a := h.start("a", network{firewall: keys{"ingressPolicy": "same-bridge"}}, tcp(8080), udp(8081).on(v4.host), tcp(8081).on(v6.host))
		b := h.start("b", network{number: 1, portmap: keys{"masqAll": true, "markMasqBit": 31}}, tcp(8082))
		before := h.targets()
		h.saveRules()
		h.flush()
		h.loadRules()

		a.must("CHECK")
		b.must("CHECK")
		a.works(8080)
		reachesByUDP(t, h.Outside.Namespace, "a", v4.host, 8081)
		h.Outside.Reaches("a", v6.host, 8081)
		h.Reaches("a", "127.0.0.1", 8080)
		for _, f := range dualStack {
			a.Reaches("a", f.host, 8080)
			wantSource(t, h.Outside.Reaches("b", f.host, 8082), b.network.gateway(f))
		}
		c := h.start("c", network{native: true, number: 2})
		h.wantNoEvent("put back")
		if after := h.targets(); fmt.Sprint(after) != fmt.Sprint(before) {
			t.Errorf("ports lead to %v, want %v", after, before)
		}
		h.del(a, b, c)
		h.wantNothingLeft()
		h.wantNoEvent("warn")
	})
}

func TestForeignObjectsAreNoObstacle(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		h.Sh(`nft 'table inet exotic {
			set ranges { typeof ip saddr . tcp dport; flags interval, timeout; counter; elements = { 10.0.0.0/8 . 1-9 timeout 1d }; }
			map any_address4 { type ipv4_addr : ipv4_addr . inet_service; elements = { 10.1.1.1 : 10.2.2.2 . 1 }; }
			quota allowance { over 1 mbytes; }
			chain ports { type filter hook forward priority 5; ip saddr . tcp dport @ranges quota name allowance; numgen inc mod 2 vmap { 0 : accept }; }
		}
		table bridge cleats { chain c { type filter hook forward priority 0; }; }'`)
		list := func() string { return h.Sh("nft --stateless list table inet exotic; nft list table bridge cleats") }
		before := list()
		p := h.start("a", network{}, tcp(8080))
		p.works(8080)
		p.must("CHECK")
		h.del(p)
		if after := list(); after != before {
			t.Errorf("foreign tables changed:\n%s\nwant:\n%s", after, before)
		}
		h.wantNoEvent("warn")
	})
}

func TestNoOtherProgramIsStarted(t *testing.T) {
	t.Parallel()
	for name, n := range shapes {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.iptables("-A FORWARD -p tcp --dport 25 -j DROP", "-t nat -A POSTROUTING -o docker0 -j MASQUERADE")
			h.Sh(`mkdir /run/traced; cd /run/traced
				for name in bridge portmap firewall cleat; do
					printf '#!/bin/sh\nCNI_PATH=%[1]s exec strace -f -qq -A -o /run/trace -e trace=execve,execveat -e signal=none %[1]s/%%s\n' $name >$name
					chmod +x $name
				done`, nettest.Plugins)
			h.BinDir = "/run/traced"
			a, b := h.start("a", n, tcp(8080), udp(8080)), h.start("b", n, tcp(8081))
			a.works(8080)
			h.del(a, b)
			calls := 4 * map[bool]int{true: 1, false: 3}[n.native]
			// A plugin may start itself again, for conntrack's entries.
			if trace := h.Sh("grep 'execve.*(' /run/trace | grep -v /proc/self/exe"); len(strings.Split(trace, "\n")) != calls {
				t.Errorf("want the %d plugin calls and no other program:\n%s", calls, trace)
			}
		})
	}
}
