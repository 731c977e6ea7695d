package firewall

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (h *host) startFirewalld(backend string) {
	h.t.Helper()
	h.PrivateEtc()
	h.StartFirewalld(backend, nil)
}

func (h *host) firewalld(method string, args ...string) string {
	h.t.Helper()
	call := nettest.AskFirewalld + "org.fedoraproject.FirewallD1." + method
	for _, arg := range args {
		call += " string:" + arg
	}
	return h.Sh("%s", call)
}

func (h *host) wantInZone(zone string, pods ...*pod) {
	h.t.Helper()
	var want []string
	for _, p := range pods {
		want = append(want, fmt.Sprintf("%s/32", p.addr(v4)), fmt.Sprintf("%s/128", p.addr(v6)))
	}
	got := slices.DeleteFunc(strings.Fields(h.firewalld("zone.getSources", zone)), func(word string) bool { return !strings.Contains(word, "/") })
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		h.t.Fatalf("zone %s has %v, want %v", zone, got, want)
	}
}

func TestFirewalld(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nftables", "iptables"} {
		parallel(t, backend, func(t *testing.T) {
			h := newHost(t, nft)
			early := h.start("early", network{}, tcp(8080))
			h.startFirewalld(backend)
			early.CannotReach(v4.outside, 80)
			h.Drifted(early.ID, "lacks")

			native := h.start("native", network{native: true, number: 1}, tcp(8081))
			named := h.start("named", network{firewall: keys{"backend": "firewalld"}}, tcp(8082))
			allWork := func() {
				t.Helper()
				for port, p := range map[int]*pod{8080: early, 8081: native, 8082: named} {
					p.works(port)
					p.must("CHECK")
				}
				early.Reaches("named", named.addr(v6), 80)
				native.Reaches("early", early.addr(v4), 80)
			}
			allWork()
			h.wantInZone("trusted", early, native, named)

			h.firewalld("reload")
			h.Drifted(named.ID, "lacks")
			zoned := h.start("zoned", network{firewall: keys{"firewalldZone": "block"}})
			allWork()
			h.wantInZone("block", zoned)
			zoned.CannotReach(v4.outside, 80)

			lost := h.newPod("lost", network{firewall: keys{"firewalldZone": "nowhere"}})
			expect.Refused(t, lost.run("ADD"), invalidConfig, "firewalldZone", "nowhere")
			h.del(lost, zoned, early)
			h.wantInZone("block")
			h.wantInZone("trusted", native, named)

			h.firewalld("reload")
			h.del(native, named)
			h.wantInZone("trusted")
			h.wantNothingLeft()
			h.wantNoEvent("warn")
		})
	}
}

func TestFirewalldIsMissing(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	p := h.newPod("a", network{firewall: keys{"backend": "firewalld"}}, tcp(8080))
	expect.Refused(t, p.run("ADD"), tryAgainLater, "backend", "firewalld")
	h.del(p)
	h.wantNothingLeft()
}

func TestSavedSourcesGoWithTheirContainers(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.PrivateEtc()
	// The administrator blocks another machine, and trusts the IPv4 address that the first container gets.
	h.StartFirewalld("nftables", map[string]string{"block": `<source address="198.51.100.7/32"/>`})
	n := network{}
	first := h.start("first", n)
	theirs := first.addr(v4) + "/32"
	h.del(first)
	h.Sh("/run/firewall-cmd --zone=trusted --add-source=%s", theirs)
	h.firewalld("runtimeToPermanent")
	state := func() string {
		return h.Sh("cat /etc/firewalld/zones/trusted.xml /etc/firewalld/zones/block.xml") + h.firewalld("zone.getSources", "trusted") +
			h.firewalld("zone.getSources", "block") + h.firewalld("zone.getRichRules", "trusted") + h.firewalld("zone.getRichRules", "block")
	}
	before := state()
	wantAsBefore := func() {
		t.Helper()
		if now := state(); now != before {
			t.Fatalf("firewalld has\n%s\nwant\n%s", now, before)
		}
	}
	h.Sh("rm /var/lib/cni/networks/*/last_reserved_ip*")
	same := h.start("same", n, tcp(8080))
	if same.addr(v4)+"/32" != theirs {
		t.Fatalf("the container has %s, want %s", same.addr(v4), theirs)
	}
	zoned := h.start("zoned", network{firewall: keys{"firewalldZone": "block"}})

	// The first release made sources alone.
	h.Sh(`/run/firewall-cmd --zone=trusted --remove-rich-rule="$(/run/firewall-cmd --zone=trusted --list-rich-rules)"`)
	same.must("CHECK")
	h.Cleat("repair")

	h.firewalld("runtimeToPermanent")
	h.Sh("cp -r /etc/firewalld/zones /run/saved; grep %s /run/saved/block.xml", zoned.addr(v6))
	h.del(zoned)
	h.Sh("test -z \"$(grep cleat /etc/firewalld/zones/*.xml)\"")
	same.works(8080)
	h.del(same)
	wantAsBefore()

	// They come back at a boot, when nothing of Cleat's names them any more.
	h.Sh("cp /run/saved/*.xml /etc/firewalld/zones")
	h.firewalld("reload")
	h.Cleat("repair")
	wantAsBefore()
	h.wantNoEvent("warn")
}
