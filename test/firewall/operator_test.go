package firewall

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestOperatorSeesRangesAndSources(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.start("relay", network{native: true}, udp(5000).through(5099, 6000), tcp(80).from("10.0.0.0/8"))
	expect.Contains(t, h.Cleat("ps"), "5000-5099/udp->6000-6099", "80/tcp->80(restricted)")
	expect.Contains(t, strings.Join(strings.Fields(h.Cleat("ps --json")), ""), `"hostPortEnd":5099`, `"allowedSources":["10.0.0.0/8"]`)
	for _, what := range []string{"5050", "5099/udp", "[::]:5000-5099/udp"} {
		expect.Contains(t, h.Cleat("inspect '"+what+"'"), "relay", "[::]:5000-5099/udp -> 6000-6099", "only from 10.0.0.0/8", "rules ranges")
	}
	for _, what := range []string{"5100", "5050/tcp"} {
		if out, err := h.Try(nettest.Plugins + "/cleat inspect " + what); err == nil {
			t.Errorf("%s is nobody's, but inspect says:\n%s", what, out)
		}
	}
	h.Cleat("uninstall --force --bin-dir /run/none --conf-dir /run/none")
	h.wantNothingLeft()
}

func TestHandoverOpensNoRestrictedPort(t *testing.T) {
	t.Parallel()
	h := newHost(t, legacy)
	n := network{link: keys{"ipMasqExempt": []string{v4.far}}, portmap: keys{"allowedSources": []string{v4.outside}, "portRanges": []string{"8080-8089"}}}
	h.Sh("mkdir /run/bin /run/conf; for name in bridge portmap; do cp /usr/lib/cni/$name /run/bin; done")
	h.Cleat("install --replace --bin-dir /run/bin")
	h.routeFromOutside(n)
	addAddress(h.Outside.Namespace, "eth0", v4.far)
	p := h.start("a", n, tcp(8080))

	const handover = "uninstall --handover --bin-dir /run/bin --conf-dir /run/conf"
	h.Sh("echo '%s' >/run/conf/net0.conflist", n.conflist(""))
	if _, err := h.Try(nettest.Plugins + "/cleat " + handover); err == nil {
		t.Fatal("the handover went ahead")
	} else {
		expect.Contains(t, err.Error(), "net0.conflist has allowedSources", "conditionsV4")
	}
	h.Sh("test -L /run/bin/portmap")

	delete(n.portmap, "allowedSources")
	h.Sh("echo '%s' >/run/conf/net0.conflist", n.conflist(""))
	expect.Contains(t, h.Cleat(handover), "has portRanges", "has ipMasqExempt", "keeps 0.0.0.0:8080-8089/tcp as it is only while it runs", "to everybody")
	h.Outside.Reaches("a", v4.host, 8080)
	h.CannotReach("127.0.0.1", 8080)
	wantSource(t, p.Reaches("outside", v4.far, 80), p.addr(v4))
	wantSource(t, p.Reaches("outside", v4.outside, 80), v4.host)
}
