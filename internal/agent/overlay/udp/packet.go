package udp

import (
	"encoding/binary"
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/checksum"
)

// The IPv4 header's least size, and the offsets of its fields (RFC 791).
const (
	headerSize = 20

	atLength      = 2
	atFragment    = 6
	atTTL         = 8
	atProtocol    = 9
	atChecksum    = 10
	atSource      = 12
	atDestination = 16
)

// packet is a well-formed IPv4 packet.
type packet []byte

// parse accepts exactly one IPv4 packet with a sound header.
func parse(data []byte) (p packet, ok bool) {
	if len(data) < headerSize || data[0]>>4 != 4 || int(binary.BigEndian.Uint16(data[atLength:])) != len(data) {
		return nil, false
	}
	if size := packet(data).headerSize(); size < headerSize || size > len(data) || checksum.Of(data[:size]) != 0 {
		return nil, false
	}
	return data, true
}

func (p packet) headerSize() int         { return int(p[0]&0x0f) * 4 }
func (p packet) source() netip.Addr      { return netip.AddrFrom4([4]byte(p[atSource:])) }
func (p packet) destination() netip.Addr { return netip.AddrFrom4([4]byte(p[atDestination:])) }
func (p packet) isLaterFragment() bool   { return binary.BigEndian.Uint16(p[atFragment:])&0x1fff != 0 }

// decrementTTL lowers the TTL by one. If the TTL would reach zero, it returns false and changes nothing.
func (p packet) decrementTTL() bool {
	if p[atTTL] <= 1 {
		return false
	}
	p[atTTL]--
	// RFC 1624: add the complement of the change, which is 0x0100 less in one word.
	sum := uint32(^binary.BigEndian.Uint16(p[atChecksum:])) + 0xfeff
	binary.BigEndian.PutUint16(p[atChecksum:], ^uint16(sum+sum>>16))
	return true
}
