package snoop

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// control sends the packets that change the tables' sets. Their route is the loopback link's, whatever addresses they have, so
// none can leave the host.
type control struct {
	// sockets has a raw socket for each family, or zero.
	sockets kernel.PerFamily[int]
}

// open makes the sockets that are missing. A host may have no IPv6, and then has no use for that one.
func (c *control) open() error {
	for _, family := range kernel.Families {
		if socket := c.sockets.Of(family); *socket == 0 {
			fd, err := markedSocket(family)
			if *socket = fd; err != nil && family == kernel.IPv4 {
				return fmt.Errorf("open a raw socket, which needs CAP_NET_RAW: %w", err)
			}
		}
	}
	return nil
}

func markedSocket(family kernel.Family) (int, error) {
	fd, err := unix.Socket(int(family), unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_RAW)
	if err != nil {
		return 0, err
	}
	mark := binary.NativeEndian.AppendUint32(nil, nft.ControlMark)
	if err := errors.Join(unix.SetsockoptString(fd, unix.SOL_SOCKET, unix.SO_MARK, string(mark)), unix.BindToDevice(fd, "lo")); err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

func (c *control) close() {
	for _, family := range kernel.Families {
		if socket := c.sockets.Of(family); *socket != 0 {
			_, *socket = unix.Close(*socket), 0
		}
	}
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// beat sends Heartbeat or StopHeartbeat.
func (c *control) beat(what nft.Control) bool { return c.send(what, nft.DNSPort, loopback, loopback) }

// send reports whether a rule has acted on the packet. It has if it has dropped it.
func (c *control) send(what nft.Control, port uint16, from, to netip.Addr) bool {
	const udpBytes, hopLimit = 8, 1
	// The kernel fills in IPv4's length and checksum.
	header := []byte{0x45, 8: hopLimit, 9: unix.IPPROTO_UDP, 11: 0}
	route := unix.Sockaddr(&unix.SockaddrInet4{Addr: loopback.As4()})
	if to.Is6() {
		header = []byte{0x60, 5: udpBytes, 6: unix.IPPROTO_UDP, 7: hopLimit}
		route = &unix.SockaddrInet6{Addr: netip.IPv6Loopback().As16()}
	}
	// Its length of zero keeps any socket from receiving it, should no rule drop it.
	udp := make([]byte, udpBytes)
	binary.BigEndian.PutUint16(udp, uint16(what))
	binary.BigEndian.PutUint16(udp[2:], port)
	socket := *c.sockets.Of(kernel.FamilyOf(to))
	return socket != 0 && errors.Is(unix.Sendto(socket, slices.Concat(header, from.AsSlice(), to.AsSlice(), udp), 0, route), unix.EPERM)
}
