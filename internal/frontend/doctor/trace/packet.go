package trace

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/checksum"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// A token marks the packets of one trace: as the start of an echo's data, or as a SYN's sequence number. Its lowest
// bit is clear, so the acknowledgement of the SYN differs from it in that bit alone.
type token uint32

// The flags of TCP.
const (
	flagSYN = 0x02
	flagRST = 0x04
	flagACK = 0x10
)

const icmpHeader, tcpHeader, hopLimit = 8, 20, 64

func ipHeader(family kernel.Family) int { return kernel.Pick(family, 20, 40) }

func icmpProtocol(family kernel.Family) uint8 {
	return kernel.Pick[uint8](family, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6)
}

func echoRequest(family kernel.Family) uint8 { return kernel.Pick[uint8](family, 8, 128) }
func echoReply(family kernel.Family) uint8   { return kernel.Pick[uint8](family, 0, 129) }

// echo returns an ICMP echo request whose IP packet has the given size, or the smallest possible size. The kernel
// computes the checksum of ICMPv6 itself.
func (t token) echo(family kernel.Family, size int) []byte {
	message := make([]byte, max(size-ipHeader(family), icmpHeader+4))
	message[0] = echoRequest(family)
	binary.BigEndian.PutUint16(message[4:], uint16(t>>16))
	binary.BigEndian.PutUint32(message[icmpHeader:], uint32(t))
	if family == kernel.IPv4 {
		binary.BigEndian.PutUint16(message[2:], checksum.Of(message))
	}
	return message
}

// segment returns a SYN, or the RST that follows it.
func (t token) segment(from, to netip.AddrPort, flags uint8) []byte {
	sequence := uint32(t)
	if flags == flagRST {
		sequence++
	}
	segment := make([]byte, tcpHeader)
	binary.BigEndian.PutUint16(segment, from.Port())
	binary.BigEndian.PutUint16(segment[2:], to.Port())
	binary.BigEndian.PutUint32(segment[4:], sequence)
	segment[12], segment[13] = tcpHeader/4<<4, flags
	binary.BigEndian.PutUint16(segment[14:], 0xffff)
	// The two families' pseudo-headers have the same sum in this order.
	binary.BigEndian.PutUint16(segment[16:],
		checksum.Of(from.Addr().AsSlice(), to.Addr().AsSlice(), []byte{0, unix.IPPROTO_TCP, 0, tcpHeader}, segment))
	return segment
}

// wrap puts an IP header before a TCP segment.
func wrap(from, to netip.Addr, segment []byte) []byte {
	family := kernel.FamilyOf(to)
	header := make([]byte, ipHeader(family))
	copy(header[len(header)-to.BitLen()/4:], append(from.AsSlice(), to.AsSlice()...))
	if family == kernel.IPv4 {
		header[0], header[8], header[9] = 0x45, hopLimit, unix.IPPROTO_TCP
		binary.BigEndian.PutUint16(header[2:], uint16(len(header)+len(segment)))
		binary.BigEndian.PutUint16(header[10:], checksum.Of(header))
	} else {
		header[0], header[6], header[7] = 0x60, unix.IPPROTO_TCP, hopLimit
		binary.BigEndian.PutUint16(header[4:], uint16(len(segment)))
	}
	return append(header, segment...)
}

// unwrap splits an IP packet. It returns no payload for anything else.
func unwrap(packet []byte) (source netip.Addr, protocol uint8, payload []byte) {
	switch {
	case len(packet) >= 20 && packet[0] == 0x45:
		return netip.AddrFrom4([4]byte(packet[12:])), packet[9], packet[20:]
	case len(packet) >= 40 && packet[0]>>4 == 6:
		return netip.AddrFrom16([16]byte(packet[8:])), packet[6], packet[40:]
	}
	return netip.Addr{}, 0, nil
}

// kind is the role of a packet in a trace.
type kind int

const (
	unrelated kind = iota
	request
	// reply is an echo reply or a SYN-ACK, and reset the answer of a closed port.
	reply
	reset
)

func (t token) classify(protocol uint8, payload []byte) kind {
	if protocol == unix.IPPROTO_TCP && len(payload) >= tcpHeader {
		switch flags := payload[13]; {
		case flags == flagSYN && binary.BigEndian.Uint32(payload[4:]) == uint32(t):
			return request
		case flags&flagACK == 0 || binary.BigEndian.Uint32(payload[8:]) != uint32(t)+1:
		case flags&flagRST != 0:
			return reset
		case flags&flagSYN != 0:
			return reply
		}
		return unrelated
	}
	for _, family := range kernel.Families {
		switch {
		case protocol != icmpProtocol(family) || len(payload) < icmpHeader+4 ||
			binary.BigEndian.Uint32(payload[icmpHeader:]) != uint32(t):
		case payload[0] == echoRequest(family):
			return request
		case payload[0] == echoReply(family):
			return reply
		}
	}
	return unrelated
}

// filter returns a socket filter that accepts only packets that may carry the token, and only their first bytes. So the
// trace never reads anybody else's traffic.
func (t token) filter() []unix.SockFilter {
	const snapshot = 128
	var program []unix.SockFilter
	// A load past the end rejects the packet, so the offsets ascend. A raw IPv6 socket gets no IP header.
	for _, header := range []uint32{0, 20, 40} {
		for _, offset := range []uint32{4, 8} {
			program = append(program,
				unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: header + offset},
				unix.SockFilter{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: ^uint32(1)},
				unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(t), Jf: 1},
				unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: snapshot})
		}
	}
	return append(program, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K})
}
