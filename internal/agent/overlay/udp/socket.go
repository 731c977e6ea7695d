package udp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"unsafe"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// offload is UDP_SEGMENT (GSO), from Linux 4.18, and UDP_GRO, from 5.0.
// They pass a batch of datagrams of equal size through the stack as one packet.
const offload kernel.Feature = "udp-offload"

const (
	// These are the kernel's limits on one GSO batch.
	maxGSOSegments = 64
	maxGSOBytes    = 0xffff - overhead
	// socketBuffer holds the packets of a few milliseconds in which the relay gets no CPU.
	socketBuffer = 4 << 20
)

// socket is the tunnel's end on the underlay. One goroutine may send while another receives.
type socket struct {
	local netip.AddrPort
	conn  *net.UDPConn
	batch *ipv4.PacketConn

	// The rest belongs to the sender.
	gso      bool
	messages []ipv4.Message
	control  []byte
}

func listen(local netip.AddrPort) (*socket, error) {
	conn, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(local))
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("open the tunnel's socket: %w; stop the program that has the port, "+
			"or set another Backend.Port on every node", err)
	} else if err != nil {
		return nil, fmt.Errorf("open the tunnel's socket: %w", err)
	}
	s := &socket{local: local, conn: conn, batch: ipv4.NewPacketConn(conn)}
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { s.tune(int(fd)) })
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("tune the socket at %s: %w", local, err)
	}
	return s, nil
}

// tune enlarges the buffers and turns on the offloads. The socket works without any of them.
func (s *socket) tune(fd int) {
	for forced, capped := range map[int]int{unix.SO_RCVBUFFORCE: unix.SO_RCVBUF, unix.SO_SNDBUFFORCE: unix.SO_SNDBUF} {
		if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, socketBuffer) != nil {
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, capped, socketBuffer)
		}
	}
	if offload.Disabled() {
		return
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1)
	// Sending would not test for GSO: an old kernel ignores the control message, and sends the batch as one datagram.
	_, err := unix.GetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT)
	s.gso = err == nil
}

// send sends each packet as a datagram, in order, and stops at the first that fails.
func (s *socket) send(packets [][]byte, to netip.AddrPort) error {
	addr := net.UDPAddrFromAddrPort(to)
	for s.gso && len(packets) > 1 {
		batch := packets[:gsoLength(packets)]
		s.control = appendSegmentSize(s.control[:0], len(batch[0]))
		s.messages = append(s.messages[:0], ipv4.Message{Buffers: batch, OOB: s.control, Addr: addr})
		_, err := s.batch.WriteBatch(s.messages, 0)
		if errors.Is(err, unix.EIO) {
			s.gso = false
			slog.Info("the underlay cannot segment UDP, so the udp back end will be slower; "+
				"turn on the link's checksum offload", "address", s.local)
		}
		if err != nil {
			break // They may pass one by one, since only then does the kernel fragment for a small path MTU.
		}
		packets = packets[len(batch):]
	}
	s.messages = s.messages[:0]
	for i := range packets {
		s.messages = append(s.messages, ipv4.Message{Buffers: packets[i : i+1], Addr: addr})
	}
	for rest := s.messages; len(rest) > 0; {
		sent, err := s.batch.WriteBatch(rest, 0)
		if err != nil {
			return err
		}
		rest = rest[sent:]
	}
	return nil
}

// gsoLength returns how many of the first packets can go as one GSO batch. All must have one size, but the last may be shorter.
func gsoLength(packets [][]byte) int {
	size := len(packets[0])
	count, total := 1, size
	for _, next := range packets[1:min(len(packets), maxGSOSegments)] {
		if total += len(next); total > maxGSOBytes || len(next) > size {
			break
		}
		if count++; len(next) < size {
			break
		}
	}
	return count
}

// appendSegmentSize appends the control message UDP_SEGMENT.
func appendSegmentSize(control []byte, size int) []byte {
	control = append(control, make([]byte, unix.CmsgSpace(2))...)
	message := control[len(control)-unix.CmsgSpace(2):]
	header := (*unix.Cmsghdr)(unsafe.Pointer(&message[0]))
	header.Level, header.Type = unix.SOL_UDP, unix.UDP_SEGMENT
	header.SetLen(unix.CmsgLen(2))
	binary.NativeEndian.PutUint16(message[unix.CmsgLen(0):], uint16(size))
	return control
}

// datagramSize returns the size of the datagrams that the kernel has joined in a message. It is positive.
func datagramSize(message *ipv4.Message) int {
	if message.NN >= unix.CmsgLen(4) {
		header, data, _, err := unix.ParseOneSocketControlMessage(message.OOB[:message.NN])
		if err == nil && header.Level == unix.SOL_UDP && header.Type == unix.UDP_GRO && len(data) >= 4 {
			return max(int(binary.NativeEndian.Uint32(data)), 1)
		}
	}
	return max(message.N, 1)
}
