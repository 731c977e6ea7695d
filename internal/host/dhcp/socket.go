package dhcp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Socket passes datagrams below IP, so it needs no address, route or free port,
// and no firewall is in its way. It keeps its namespace alive until Close.
type Socket struct {
	file  *os.File
	raw   syscall.RawConn
	index int
}

// forClients lets only UDP to the client's port through, so that a busy container costs nothing.
var forClients = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_ABS, K: 0xfffff000}, // The frame's protocol.
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.ETH_P_IP, Jf: 6},
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: 9},
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.IPPROTO_UDP, Jf: 4},
	{Code: unix.BPF_LDX | unix.BPF_B | unix.BPF_MSH},
	{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_IND, K: 2},
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: clientPort, Jf: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: maxPacketBytes},
	{Code: unix.BPF_RET | unix.BPF_K},
}

const maxPacketBytes = 4096

// Open returns a socket that only sends, on a link of the calling thread's namespace.
func Open(index int) (*Socket, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket (this needs CAP_NET_RAW and the kernel module af_packet): %w", err)
	}
	s := &Socket{file: os.NewFile(uintptr(fd), "packet socket"), index: index}
	s.raw, _ = s.file.SyscallConn() // It fails only for a nil file.
	return s, nil
}

// Listen has the socket receive too. It sees replies that a bridge or a redirect in the container takes for a virtual machine.
func (s *Socket) Listen() (err error) {
	controlErr := s.raw.Control(func(fd uintptr) {
		err = cmp.Or(
			unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(forClients)), Filter: &forClients[0]}),
			unix.SetsockoptInt(int(fd), unix.SOL_PACKET, unix.PACKET_AUXDATA, 1),
			unix.Bind(int(fd), &unix.SockaddrLinklayer{Protocol: bigEndian(unix.ETH_P_ALL), Ifindex: s.index}))
	})
	if err = cmp.Or(controlErr, err); err != nil {
		return fmt.Errorf("listen for DHCP: %w", err)
	}
	return nil
}

func bigEndian(n uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, n))
}

// Close also ends a Receive. It may be called again.
func (s *Socket) Close() { _ = s.file.Close() }

// Send sends a datagram, with a VLAN's tag unless that is zero.
func (s *Socket) Send(d Datagram, vlan uint16) (err error) {
	to, packet := &unix.SockaddrLinklayer{Protocol: bigEndian(unix.ETH_P_IP), Ifindex: s.index, Halen: uint8(len(d.NextHop))}, d.packet()
	if copy(to.Addr[:], d.NextHop); vlan != 0 {
		to.Protocol = bigEndian(unix.ETH_P_8021Q)
		packet = append(binary.BigEndian.AppendUint32(nil, uint32(vlan)<<16|unix.ETH_P_IP), packet...)
	}
	controlErr := s.raw.Control(func(fd uintptr) { err = unix.Sendto(int(fd), packet, 0, to) })
	if err = cmp.Or(controlErr, err); err != nil {
		return fmt.Errorf("send to %s: %w", d.To, err)
	}
	return nil
}

// Receive returns the next message for a client and the neighbour that passed it on, or os.ErrDeadlineExceeded.
func (s *Socket) Receive(deadline time.Time) (message []byte, neighbour net.HardwareAddr, err error) {
	if err := s.file.SetReadDeadline(deadline); err != nil {
		return nil, nil, err
	}
	packet, control := make([]byte, maxPacketBytes), make([]byte, 64)
	for {
		var length, controlLength int
		var sender unix.Sockaddr
		readErr := s.raw.Read(func(fd uintptr) bool {
			length, controlLength, _, sender, err = unix.Recvmsg(int(fd), packet, control, 0)
			return !errors.Is(err, unix.EAGAIN)
		})
		if err = cmp.Or(readErr, err); err != nil {
			return nil, nil, fmt.Errorf("receive: %w", err)
		}
		from, ok := sender.(*unix.SockaddrLinklayer)
		if !ok || from.Pkttype == unix.PACKET_OUTGOING {
			continue
		} else if message := messageIn(packet[:length], isSummed(control[:controlLength])); message != nil {
			return message, from.Addr[:6], nil
		}
	}
}

// isSummed reads a packet's status, which leads its auxiliary data.
func isSummed(control []byte) bool {
	messages, _ := unix.ParseSocketControlMessage(control)
	return len(messages) == 0 || len(messages[0].Data) < 4 || binary.NativeEndian.Uint32(messages[0].Data)&unix.TP_STATUS_CSUMNOTREADY == 0
}
