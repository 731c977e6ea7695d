package networks

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestSpoofCheck(t *testing.T) {
	n := newNode(t)
	spoofChecked := plugin("bridge", `"isGateway":true,"macspoofchk":true`, leasing(1))
	n.Serve("node", 80)
	n.NewPod("warm", list("net", spoofChecked)).MustRun("ADD", "DEL")
	expect.Contains(t, n.Rules(), "!cleat_spoof")
	n.Clean = stateOf(n)
	a := n.NewPod("a", list("net", spoofChecked)).MustRun("ADD", "CHECK")
	b := n.NewPod("b", list("net", spoofChecked, plugin("tuning", `"mac":"02:00:00:00:00:0b"`))).MustRun("ADD", "CHECK")
	holds := func(p *nettest.Pod) {
		t.Helper()
		mac := p.Result.Interfaces[2].Mac
		p.Sh("ip link set eth0 address 02:00:00:00:00:99")
		p.CannotReach("10.1.0.1", 80)
		p.Sh("ip link set eth0 address %s", mac)
		p.Reaches("node", "10.1.0.1", 80)
	}
	holds(a)
	holds(b)

	// The host's own nft can save the table and load it again.
	n.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
	holds(a.MustRun("CHECK"))
	for _, damage := range []string{"flush ruleset", "flush table bridge cleat_spoof", "flush set bridge cleat_spoof ports"} {
		n.Sh("nft %s", damage)
		n.Drifted("b", "passes frames from other addresses than 02:00:00:00:00:0b")
		n.Cleat("repair")
		a.MustRun("CHECK")
		holds(b.MustRun("CHECK"))
	}
	n.Sh("nft flush ruleset")
	nettest.Repaired(t, b.Run("CHECK"), "passes frames from other addresses")
	holds(b)
	n.Cleat("repair")

	n.Sh("truncate -s 9 $(grep -l '\"a\"' /var/lib/cni/cleat/attachments/*)")
	a.MustRun("DEL")
	expect.Equal(t, "guarded ports", strings.Count(n.Rules(), "veth"), 2)
	n.Kill(b.Container)
	n.Cleat("gc")
	wantClean(n, a)

	n.NewPod("lost", list("net", spoofChecked)).MustRun("ADD")
	n.Sh("rm -r /var/lib/cni/cleat")
	n.Cleat("uninstall --force --bin-dir /opt/none")
	expect.Contains(t, n.Rules(), "!cleat")
}
