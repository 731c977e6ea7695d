package dhcp

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"time"

	"github.com/mdlayher/socket"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Socket sends and receives datagrams below the IP layer, so it needs no address, route or free port, and no firewall can
// block it. It keeps its namespace alive until Close.
type Socket struct {
	conn  *socket.Conn
	index int
}

// clientFilter passes only UDP to the DHCP client's port, so that a busy container's traffic costs nothing.
var clientFilter = []bpf.Instruction{
	bpf.LoadExtension{Num: bpf.ExtProto},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_IP, SkipFalse: 6},
	bpf.LoadAbsolute{Off: 9, Size: 1}, // The IP protocol.
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_UDP, SkipFalse: 4},
	bpf.LoadMemShift{Off: 0},          // The IP header's length.
	bpf.LoadIndirect{Off: 2, Size: 2}, // The destination port.
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: clientPort, SkipFalse: 1},
	bpf.RetConstant{Val: maxPacketBytes},
	bpf.RetConstant{Val: 0},
}

const maxPacketBytes = 4096

// Open returns a socket that only sends, on a link of the calling thread's namespace.
func Open(index int) (*Socket, error) {
	conn, err := socket.Socket(unix.AF_PACKET, unix.SOCK_DGRAM, 0, "packet socket", nil)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket (this needs CAP_NET_RAW and the kernel module af_packet): %w", err)
	}
	return &Socket{conn, index}, nil
}

// Listen makes the socket receive too. It sees replies even if a bridge or a redirect in the container passes
// them to a virtual machine.
func (s *Socket) Listen() error {
	filter, err := bpf.Assemble(clientFilter)
	if err == nil {
		err = cmp.Or(
			s.conn.SetBPF(filter),
			s.conn.SetsockoptInt(unix.SOL_PACKET, unix.PACKET_AUXDATA, 1),
			s.conn.Bind(&unix.SockaddrLinklayer{Protocol: bigEndian(unix.ETH_P_ALL), Ifindex: s.index}))
	}
	if err != nil {
		return fmt.Errorf("listen for DHCP: %w", err)
	}
	return nil
}

func bigEndian(n uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, n))
}

// Close closes the socket, which also ends a Receive. It may be called again.
func (s *Socket) Close() { _ = s.conn.Close() }

// Send sends a datagram, with a VLAN's tag unless that is zero.
func (s *Socket) Send(d Datagram, vlan uint16) error {
	to := &unix.SockaddrLinklayer{Protocol: bigEndian(unix.ETH_P_IP), Ifindex: s.index, Halen: uint8(len(d.NextHop))}
	packet := d.packet()
	if copy(to.Addr[:], d.NextHop); vlan != 0 {
		to.Protocol = bigEndian(unix.ETH_P_8021Q)
		packet = append(binary.BigEndian.AppendUint32(nil, uint32(vlan)<<16|unix.ETH_P_IP), packet...)
	}
	// A link that cannot take the packet must not hold up the caller, who may be a DEL.
	_ = s.conn.SetWriteDeadline(time.Now().Add(time.Second))
	if err := s.conn.Sendto(context.Background(), packet, 0, to); err != nil {
		return fmt.Errorf("send to %s: %w", d.To, err)
	}
	return nil
}

// Receive returns the next message for a client and the neighbour that passed it on, or os.ErrDeadlineExceeded.
func (s *Socket) Receive(deadline time.Time) (message []byte, neighbour net.HardwareAddr, err error) {
	if err := s.conn.SetReadDeadline(deadline); err != nil {
		return nil, nil, err
	}
	packet, control := make([]byte, maxPacketBytes), make([]byte, 64)
	for {
		length, controlLength, _, sender, err := s.conn.Recvmsg(context.Background(), packet, control, 0)
		if err != nil {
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

// isSummed reports whether a packet's checksum is complete, going by the status at the start of its auxiliary data.
func isSummed(control []byte) bool {
	messages, _ := unix.ParseSocketControlMessage(control)
	return len(messages) == 0 || len(messages[0].Data) < 4 ||
		binary.NativeEndian.Uint32(messages[0].Data)&unix.TP_STATUS_CSUMNOTREADY == 0
}
