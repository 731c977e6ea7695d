package udp

import (
	"encoding/binary"
	"log/slog"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/cleatnet/cleat/internal/base/checksum"
)

// icmpType is the type of an ICMP error. Both have the code 0.
type icmpType uint8

const (
	netUnreachable icmpType = 3
	timeExceeded   icmpType = 11
)

const (
	icmpHeaderSize = 8
	// RFC 1812 has a router quote as much as fits in 576 bytes.
	maxQuote = 576 - headerSize - icmpHeaderSize
)

// allowsICMPError applies RFC 1812, section 4.3.2.7, which keeps one ICMP error from causing another.
func (p packet) allowsICMPError() bool {
	if p.isLaterFragment() || !p.source().IsGlobalUnicast() || !p.destination().IsGlobalUnicast() {
		return false
	}
	if p[atProtocol] != unix.IPPROTO_ICMP {
		return true
	}
	if len(p) == p.headerSize() {
		return false
	}
	switch p[p.headerSize()] {
	case 0, 8, 13, 14, 15, 16, 17, 18: // The queries: echo, timestamp, information and mask.
		return true
	}
	return false
}

// errorAbout returns the packet that tells p's sender of a failure. The kernel
// fills in the source address, the ID and the header's checksum.
func errorAbout(p packet, kind icmpType) []byte {
	reply := append(make([]byte, headerSize+icmpHeaderSize), p[:min(len(p), maxQuote)]...)
	reply[0], reply[1] = 4<<4|headerSize/4, 0xc0 // The precedence of internetwork control.
	reply[atTTL], reply[atProtocol] = 64, unix.IPPROTO_ICMP
	binary.BigEndian.PutUint16(reply[atLength:], uint16(len(reply)))
	copy(reply[atDestination:], p[atSource:atDestination])
	message := reply[headerSize:]
	message[0] = byte(kind)
	binary.BigEndian.PutUint16(message[2:], checksum.Of(message))
	return reply
}

// reporter sends ICMP errors through a raw socket. If one were written to the TUN device,
// the kernel would drop it as a martian, since its source is a local address.
type reporter struct {
	// fd is negative where the agent may not open a raw socket.
	fd    int
	limit *rate.Limiter
}

func openReporter() *reporter {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		slog.Warn("the udp back end will drop undeliverable packets with no ICMP error; give the agent CAP_NET_RAW", "error", err)
	}
	// These are the kernel's own defaults for icmp_msgs_per_sec and icmp_msgs_burst.
	return &reporter{fd: fd, limit: rate.NewLimiter(1000, 50)}
}

func (r *reporter) report(p packet, kind icmpType) {
	if r.fd >= 0 && p.allowsICMPError() && r.limit.Allow() {
		// An error that cannot be sent is lost, as on any router.
		_ = unix.Sendto(r.fd, errorAbout(p, kind), 0, &unix.SockaddrInet4{Addr: p.source().As4()})
	}
}

func (r *reporter) close() {
	if r.fd >= 0 {
		_ = unix.Close(r.fd)
	}
}
