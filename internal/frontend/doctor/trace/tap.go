package trace

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Capture is a request or a reply that was seen on a link. An arriving packet is seen before the firewall, and a
// leaving packet after it.
type Capture struct {
	InContainer, Reply, Leaving bool
	Link                        int
	Source                      netip.Addr
}

// tap sees a trace's packets on every link of one namespace.
type tap struct {
	socket int
	token  token
}

func openTap(t token) (tap, error) {
	// The socket has no protocol, so it receives nothing until it has its filter and is bound.
	socket, err := filteredSocket(t, unix.AF_PACKET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return tap{}, fmt.Errorf("open a packet socket: %w", err)
	}
	every := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	if err := unix.Bind(socket, &unix.SockaddrLinklayer{Protocol: every}); err != nil {
		_ = unix.Close(socket)
		return tap{}, fmt.Errorf("bind a packet socket: %w", err)
	}
	return tap{socket, t}, nil
}

func filteredSocket(t token, domain, kind, protocol int) (int, error) {
	socket, err := unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return -1, err
	}
	program := t.filter()
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	if err := unix.SetsockoptSockFprog(socket, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter); err != nil {
		_ = unix.Close(socket)
		return -1, err
	}
	return socket, nil
}

func (t tap) close() { _ = unix.Close(t.socket) }

func (t tap) drain(inContainer bool) (seen []Capture) {
	for buffer := make([]byte, 128); ; {
		size, from, err := unix.Recvfrom(t.socket, buffer, 0)
		if err != nil {
			return seen
		}
		source, protocol, payload := unwrap(buffer[:size])
		if at, ok := from.(*unix.SockaddrLinklayer); ok {
			if found := t.token.classify(protocol, payload); found != unrelated {
				seen = append(seen, Capture{
					InContainer: inContainer, Reply: found != request, Leaving: at.Pkttype == unix.PACKET_OUTGOING,
					Link: at.Ifindex, Source: source,
				})
			}
		}
	}
}
