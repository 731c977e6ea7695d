package trace

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Anybody on a link can send the taps a packet.
func FuzzClassify(f *testing.F) {
	const mark = token(0x01020304)
	for _, text := range []string{"192.0.2.1:80", "[2001:db8::1]:80"} {
		end := netip.MustParseAddrPort(text)
		f.Add(wrap(end.Addr(), end.Addr(), mark.segment(end, end, flagSYN)))
		f.Add(mark.echo(kernel.FamilyOf(end.Addr()), 0))
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		_, protocol, payload := unwrap(packet)
		for _, protocol := range []uint8{protocol, unix.IPPROTO_TCP, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6} {
			if mark.classify(protocol, payload) != unrelated && (mark+2).classify(protocol, payload) != unrelated {
				t.Fatalf("%x belongs to two traces", packet)
			}
		}
	})
}
