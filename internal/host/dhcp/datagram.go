package dhcp

import (
	"encoding/binary"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/checksum"
)

const (
	serverPort, clientPort = 67, 68
	ipHeader, udpHeader    = 20, 8
	// fragmented masks the More Fragments flag and the fragment offset.
	fragmented = 0x3fff
)

// Datagram is a message to a server, with the addresses to send it by.
type Datagram struct {
	From, To netip.Addr
	NextHop  net.HardwareAddr
	Message  []byte
}

// Broadcast addresses a message to every server on the link.
func Broadcast(from netip.Addr, message []byte) Datagram {
	return Datagram{from, netip.AddrFrom4([4]byte{255, 255, 255, 255}), net.HardwareAddr{255, 255, 255, 255, 255, 255}, message}
}

// packet returns the datagram from its IP header on.
func (d Datagram) packet() []byte {
	packet := append(make([]byte, ipHeader+udpHeader), d.Message...)
	ip, udp := packet[:ipHeader], packet[ipHeader:]
	ip[0], ip[8], ip[9] = 4<<4|ipHeader/4, 64, unix.IPPROTO_UDP
	binary.BigEndian.PutUint16(ip[2:], uint16(len(packet)))
	copy(ip[12:16], d.From.AsSlice())
	copy(ip[16:20], d.To.AsSlice())
	binary.BigEndian.PutUint16(ip[10:], checksum.Of(ip))
	binary.BigEndian.PutUint16(udp[0:], clientPort)
	binary.BigEndian.PutUint16(udp[2:], serverPort)
	binary.BigEndian.PutUint16(udp[4:], uint16(len(udp)))
	// A sum of zero goes out as no sum, which IPv4 allows.
	binary.BigEndian.PutUint16(udp[6:], udpChecksum(ip, udp))
	return packet
}

// messageIn returns the payload of an IP packet for a DHCP client, or nil for any other or a damaged packet. summed is
// false for a packet that never left this machine, whose UDP checksum is therefore unfinished.
func messageIn(packet []byte, summed bool) []byte {
	if len(packet) < ipHeader || packet[0]>>4 != 4 || packet[9] != unix.IPPROTO_UDP ||
		binary.BigEndian.Uint16(packet[6:])&fragmented != 0 {
		return nil
	}
	header, total := 4*int(packet[0]&0xf), int(binary.BigEndian.Uint16(packet[2:]))
	if header < ipHeader || total < header+udpHeader || total > len(packet) || checksum.Of(packet[:header]) != 0 {
		return nil
	}
	udp := packet[header:total]
	length := int(binary.BigEndian.Uint16(udp[4:]))
	if binary.BigEndian.Uint16(udp[2:]) != clientPort || length < udpHeader || length > len(udp) {
		return nil
	}
	if summed && binary.BigEndian.Uint16(udp[6:]) != 0 && udpChecksum(packet, udp[:length]) != 0 {
		return nil
	}
	return udp[udpHeader:length]
}

func udpChecksum(ip, udp []byte) uint16 {
	return checksum.Of(ip[12:20], binary.BigEndian.AppendUint16([]byte{0, unix.IPPROTO_UDP}, uint16(len(udp))), udp)
}
