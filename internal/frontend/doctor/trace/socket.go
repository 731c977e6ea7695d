package trace

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// socket sends raw packets from one of a namespace's own addresses. That namespace's kernel knows of no connection, so
// it answers a SYN-ACK with a reset.
type socket struct {
	token    token
	raw      int
	protocol uint8
	to       netip.Addr
	message  []byte
	// portHolder is a bound socket that keeps real connections from using the source port, or -1.
	portHolder int
}

func sockaddr(addr netip.Addr) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4()}
	}
	// The zone of a link-local address is a link's index.
	var zone uint32
	_, _ = fmt.Sscan(addr.Zone(), &zone)
	return &unix.SockaddrInet6{Addr: addr.As16(), ZoneId: zone}
}

func addrPortOf(address unix.Sockaddr) netip.AddrPort {
	switch typed := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(typed.Addr), uint16(typed.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(typed.Addr), uint16(typed.Port))
	}
	return netip.AddrPort{}
}

func openSocket(t token, r Request) (_ sender, err error) {
	family := kernel.FamilyOf(r.To.Addr())
	s := &socket{token: t, raw: -1, portHolder: -1, to: r.To.Addr(), protocol: icmpProtocol(family),
		message: t.echo(family, r.Size)}
	defer func() {
		if err != nil {
			s.close()
			err = fmt.Errorf("open a socket at %s: %w", r.From, err)
		}
	}()
	if r.To.Port() != 0 {
		if s.portHolder, err = unix.Socket(int(family), unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
			return nil, err
		} else if err := unix.Bind(s.portHolder, sockaddr(r.From)); err != nil {
			return nil, err
		}
		held, err := unix.Getsockname(s.portHolder)
		if err != nil {
			return nil, err
		}
		s.protocol, s.message = unix.IPPROTO_TCP, t.segment(addrPortOf(held), r.To, flagSYN)
	}
	if s.raw, err = filteredSocket(t, int(family), unix.SOCK_RAW, int(s.protocol)); err != nil {
		return nil, err
	}
	return s, unix.Bind(s.raw, sockaddr(r.From))
}

func (s *socket) fd() int { return s.raw }

func (s *socket) send() error { return unix.Sendto(s.raw, s.message, 0, sockaddr(s.to)) }

func (s *socket) receive() kind {
	for buffer := make([]byte, 128); ; {
		size, from, err := unix.Recvfrom(s.raw, buffer, 0)
		if err != nil {
			return unrelated
		}
		payload := buffer[:size]
		if s.to.Is4() {
			_, _, payload = unwrap(payload)
		}
		// A reply that was not translated back is of no use to a client.
		if found := s.token.classify(s.protocol, payload); found > request && addrPortOf(from).Addr() == s.to.WithZone("") {
			return found
		}
	}
}

func (s *socket) close() {
	for _, fd := range []int{s.raw, s.portHolder} {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}
