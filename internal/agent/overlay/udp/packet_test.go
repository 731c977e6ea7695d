package udp

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/base/checksum"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 500) }

func build(source, destination string, ttl, protocol byte, payload ...byte) packet {
	p := append(make(packet, headerSize), payload...)
	p[0], p[atTTL], p[atProtocol] = 0x45, ttl, protocol
	binary.BigEndian.PutUint16(p[atLength:], uint16(len(p)))
	copy(p[atSource:], netip.MustParseAddr(source).AsSlice())
	copy(p[atDestination:], netip.MustParseAddr(destination).AsSlice())
	return sealed(p)
}

func sealed(p packet) packet {
	clear(p[atChecksum:atSource])
	binary.BigEndian.PutUint16(p[atChecksum:], checksum.Of(p[:min(len(p), p.headerSize())]))
	return p
}

func TestParseRefusesMalformedPackets(t *testing.T) {
	for name, spoil := range map[string]func(packet) packet{
		"empty":        func(packet) packet { return nil },
		"truncated":    func(p packet) packet { return p[:len(p)-1] },
		"trailer":      func(p packet) packet { return append(p, 0) },
		"IPv6":         func(p packet) packet { p[0] = 0x65; return sealed(p) },
		"short header": func(p packet) packet { p[0] = 0x44; return sealed(p) },
		"long header":  func(p packet) packet { p[0] = 0x4f; return sealed(p) },
		"checksum":     func(p packet) packet { p[atTTL]++; return p },
	} {
		if _, ok := parse(spoil(build("10.0.0.1", "10.0.1.1", 64, unix.IPPROTO_UDP, 1, 2, 3))); ok {
			t.Errorf("%s: accepted", name)
		}
	}
}

func TestHopEqualsRecomputing(t *testing.T) {
	p := build("10.0.0.1", "10.0.1.1", 0, unix.IPPROTO_TCP)
	for id := range 1 << 16 { // The IDs bring about every checksum.
		binary.BigEndian.PutUint16(p[4:], uint16(id))
		p[atTTL] = 64
		if !sealed(p).decrementTTL() || p[atTTL] != 63 || !bytes.Equal(p, sealed(slices.Clone(p))) {
			t.Fatalf("ID %d: got % x", id, p)
		}
	}
	for ttl := range byte(2) {
		if p := build("10.0.0.1", "10.0.1.1", ttl, unix.IPPROTO_TCP); p.decrementTTL() || p[atTTL] != ttl {
			t.Errorf("TTL %d: the packet went on, or was changed", ttl)
		}
	}
}

func TestWhichPacketsDeserveErrors(t *testing.T) {
	fragment := func(field uint16) packet {
		p := build("10.0.0.1", "10.0.1.1", 1, unix.IPPROTO_UDP, 0)
		binary.BigEndian.PutUint16(p[atFragment:], field)
		return sealed(p)
	}
	for name, test := range map[string]struct {
		packet
		want bool
	}{
		"echo":           {build("10.0.0.1", "10.0.1.1", 1, unix.IPPROTO_ICMP, 8), true},
		"first fragment": {fragment(0x2000), true},
		"later fragment": {fragment(0x0001), false},
		"unreachable":    {build("10.0.0.1", "10.0.1.1", 1, unix.IPPROTO_ICMP, 3), false},
		"time exceeded":  {build("10.0.0.1", "10.0.1.1", 1, unix.IPPROTO_ICMP, 11), false},
		"empty ICMP":     {build("10.0.0.1", "10.0.1.1", 1, unix.IPPROTO_ICMP), false},
		"to multicast":   {build("10.0.0.1", "224.0.0.1", 1, unix.IPPROTO_UDP), false},
		"to broadcast":   {build("10.0.0.1", "255.255.255.255", 1, unix.IPPROTO_UDP), false},
		"from nowhere":   {build("0.0.0.0", "10.0.1.1", 1, unix.IPPROTO_UDP), false},
		"from loopback":  {build("127.0.0.1", "10.0.1.1", 1, unix.IPPROTO_UDP), false},
	} {
		if got := test.allowsICMPError(); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func FuzzPacket(f *testing.F) {
	f.Add([]byte(build("10.0.0.1", "10.0.1.1", 2, unix.IPPROTO_ICMP, 8, 0, 0)))
	f.Add([]byte(build("10.0.0.1", "10.0.1.1", 1, unix.IPPROTO_TCP, make([]byte, 1000)...)))
	f.Fuzz(func(t *testing.T, data []byte) {
		parse(data)
		if len(data) < headerSize {
			return
		}
		p, ok := parse(sealed(slices.Clone(data))) // Chance would seldom get past the checksum.
		if !ok {
			return
		}
		p.decrementTTL()
		if _, ok := parse(p); !ok {
			t.Fatalf("a hop spoilt % x", p)
		}
		if p.allowsICMPError() {
			reply, ok := parse(sealed(errorAbout(p, timeExceeded)))
			if !ok || len(reply) > 576 || reply.destination() != p.source() || checksum.Of(reply[headerSize:]) != 0 ||
				!bytes.HasPrefix(p, reply[headerSize+icmpHeaderSize:]) {
				t.Fatalf("bad error about % x: % x", p, reply)
			}
		}
	})
}

func TestGSOBatchesSplitBackIntoTheirPackets(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{40, 1472, 8972}).Draw(t, "size")
		packets := slices.Repeat([][]byte{make([]byte, size)}, rapid.IntRange(1, 100).Draw(t, "equal"))
		for _, size := range rapid.SliceOf(rapid.IntRange(size-1, size+1)).Draw(t, "others") {
			packets = append(packets, make([]byte, size))
		}
		batch := packets[:gsoLength(packets)]
		joined := bytes.Join(batch, nil)
		if len(batch) > maxGSOSegments || len(joined) > maxGSOBytes || !slices.EqualFunc(slices.Collect(slices.Chunk(joined, size)), batch, bytes.Equal) {
			t.Fatalf("a batch of %d packets and %d bytes", len(batch), len(joined))
		}
	})
}
