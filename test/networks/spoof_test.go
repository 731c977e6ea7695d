package networks

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestSpoofCheck(t *testing.T) {
	n := newNode(t)
	guarded := plugin("bridge", `"isGateway":true,"macspoofchk":true`, leasing(1))
	n.Serve("node", 80)
	n.pod("warm", list("net", guarded)).must("ADD", "DEL")
	says(t, n.Rules(), "!cleat_spoof")
	n.clean = n.state()
	a := n.pod("a", list("net", guarded)).must("ADD", "CHECK")
	b := n.pod("b", list("net", guarded, plugin("tuning", `"mac":"02:00:00:00:00:0b"`))).must("ADD", "CHECK")
	holds := func(p *pod) {
		t.Helper()
		mac := p.result.Interfaces[2].Mac
		p.Sh("ip link set eth0 address 02:00:00:00:00:99")
		p.CannotReach("10.1.0.1", 80)
		p.Sh("ip link set eth0 address %s", mac)
		p.Reaches("node", "10.1.0.1", 80)
	}
	holds(a)
	holds(b)

	// The host's own nft can save the table and load it again.
	n.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
	holds(a.must("CHECK"))
	for _, damage := range []string{"flush ruleset", "flush table bridge cleat_spoof", "flush set bridge cleat_spoof ports"} {
		n.Sh("nft %s", damage)
		n.Drifted("b", "passes frames from other addresses than 02:00:00:00:00:0b")
		n.Cleat("repair")
		a.must("CHECK")
		holds(b.must("CHECK"))
	}
	n.Sh("nft flush ruleset")
	nettest.Repaired(t, b.try("CHECK"), "passes frames from other addresses")
	holds(b)
	n.Cleat("repair")

	n.Sh("truncate -s 9 $(grep -l '\"a\"' /var/lib/cni/cleat/attachments/*)")
	a.must("DEL")
	equal(t, "guarded ports", strings.Count(n.Rules(), "veth"), 2)
	n.Kill(b.Container)
	n.Cleat("gc")
	n.isClean(a)

	n.pod("lost", list("net", guarded)).must("ADD")
	n.Sh("rm -r /var/lib/cni/cleat")
	n.Cleat("uninstall --force --bin-dir /opt/none")
	says(t, n.Rules(), "!cleat")
}
