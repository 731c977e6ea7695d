package mesh

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/host/link"
)

// The event for the mesh's own write must read as the entry that it wanted, or it would wake itself.
func TestEntryReadsBackAsWritten(t *testing.T) {
	v4, v6, mac := netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::2"), MAC{2, 0, 0, 0, 0, 9}
	subnet := netip.MustParsePrefix("10.244.2.0/24")
	for _, entry := range []Entry{
		Neighbour{7, v4, mac}, Neighbour{7, v6, mac}, Forwarding{7, mac, v4}, Forwarding{7, mac, v6},
		Route{Dst: subnet}, Route{Dst: subnet, Link: 7}, Route{Dst: subnet, Via: v4, Link: 7, OnLink: true}, Route{Dst: subnet, Via: v4, Link: 7, protocol: unix.RTPROT_BOOT},
		rule{src: netip.PrefixFrom(v4, 32), dst: subnet, priority: 99, table: unix.RT_TABLE_MAIN},
		rule{dst: subnet, priority: 99, table: unix.RT_TABLE_MAIN}, rule{dst: netip.MustParsePrefix("::/0"), port: 51820, priority: 100, table: 1000},
	} {
		kind, body := encode(entry, link.RouteProtocol)
		if got := decode(uint16(kind), body, link.RouteProtocol); got != entry {
			t.Errorf("got %#v, want %#v", got, entry)
		}
	}
}

func TestDecodeTakesAnyMessage(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kind := rapid.SampledFrom([]uint16{unix.RTM_NEWROUTE, unix.RTM_DELNEIGH, unix.RTM_NEWADDR, unix.RTM_NEWLINK}).Draw(t, "kind")
		data := rapid.SliceOfN(rapid.Byte(), 0, 64).Draw(t, "data")
		if entry := decode(kind, data, link.RouteProtocol); entry != nil && (kind == unix.RTM_NEWLINK || len(data) < unix.SizeofIfAddrmsg) {
			t.Fatalf("got %v", entry)
		}
	})
}
