package dhcp

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/base/checksum"
	"github.com/cleatnet/cleat/internal/ledger"
)

// reply swaps the ports of a datagram, which keeps its checksums right.
func reply(message []byte) []byte {
	packet := Broadcast(netip.MustParseAddr("192.0.2.1"), message).packet()
	binary.BigEndian.PutUint32(packet[ipHeader:], serverPort<<16|clientPort)
	return packet
}

func TestDamagedPacketsAreDropped(t *testing.T) {
	whole := reply([]byte("odd"))
	if got := messageIn(whole, true); string(got) != "odd" {
		t.Fatalf("got %q", got)
	}
	for i := range whole {
		flipped := bytes.Clone(whole)
		if flipped[i] ^= 0x10; messageIn(flipped, true) != nil || messageIn(whole[:i], true) != nil {
			t.Errorf("a packet that is damaged or cut at byte %d passes", i)
		}
	}
	if whole[ipHeader+6]++; messageIn(whole, false) == nil {
		t.Error("a packet whose checksum was left to the hardware is dropped")
	}
}

func FuzzMessageIn(f *testing.F) {
	for _, seed := range [][]byte{nil, reply(nil), reply([]byte("message")), reply(make([]byte, 300))[:40], append([]byte{0x4f}, reply(nil)[1:]...)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		// With its header's checksum corrected, a packet gets further.
		if packet := bytes.Clone(data); len(packet) >= ipHeader {
			clear(packet[10:12])
			binary.BigEndian.PutUint16(packet[10:], checksum.Of(packet[:min(len(packet), 4*int(packet[0]&0xf))]))
			if message := messageIn(packet, false); len(message) > len(packet)-ipHeader {
				t.Errorf("%d bytes came out of %d", len(message), len(packet))
			}
		}
		if len(data) < maxPacketBytes && !bytes.Equal(messageIn(reply(data), true), data) {
			t.Error("a message did not survive its datagram")
		}
	})
}

func TestLongClientIdentifierIsCut(t *testing.T) {
	options, err := Keys{}.Options(ledger.Key{ContainerID: strings.Repeat("c", 250), Network: "network", IfName: "eth0"}, func(string) string { return "" })
	if want := "\x00" + strings.Repeat("c", 250) + "/net"; err != nil || string(options[clientID]) != want {
		t.Errorf("got %q, %v", options[clientID], err)
	}
}
