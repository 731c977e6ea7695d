package snoop

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// packet is a UDP datagram or a TCP segment. The kernel has already put its fragments together.
type packet struct {
	from, to netip.AddrPort
	tcp      bool
	// The sequence numbers and the flags are TCP's.
	sequence, acknowledged uint32
	flags                  byte
	data                   []byte
}

const flagFIN, flagSYN, flagRST, flagACK = 0x01, 0x02, 0x04, 0x10

// parsePacket reads an IP packet of either family.
func parsePacket(raw []byte) (p packet, ok bool) {
	var from, to netip.Addr
	var protocol byte
	switch {
	case len(raw) >= 20 && raw[0]>>4 == 4 && binary.BigEndian.Uint16(raw[6:])&0x3fff == 0:
		from, to, protocol = kernel.Addr(raw[12:16]), kernel.Addr(raw[16:20]), raw[9]
		raw = raw[min(len(raw), 4*int(raw[0]&0x0f)):]
	case len(raw) >= 40 && raw[0]>>4 == 6:
		from, to, protocol, raw = netip.AddrFrom16([16]byte(raw[8:])), netip.AddrFrom16([16]byte(raw[24:])), raw[6], raw[40:]
		for len(raw) >= 8 && (protocol == unix.IPPROTO_HOPOPTS || protocol == unix.IPPROTO_DSTOPTS) {
			protocol, raw = raw[0], raw[min(len(raw), 8+8*int(raw[1])):]
		}
	}
	switch {
	case protocol == unix.IPPROTO_UDP && len(raw) >= 8:
		p.data = raw[8:]
	case protocol == unix.IPPROTO_TCP && len(raw) >= 20 && raw[12]>>4 >= 5:
		p.tcp, p.sequence, p.acknowledged = true, binary.BigEndian.Uint32(raw[4:]), binary.BigEndian.Uint32(raw[8:])
		p.flags, p.data = raw[13], raw[min(len(raw), 4*int(raw[12]>>4)):]
	default:
		return p, false
	}
	p.from, p.to = netip.AddrPortFrom(from, binary.BigEndian.Uint16(raw)), netip.AddrPortFrom(to, binary.BigEndian.Uint16(raw[2:]))
	return p, true
}
