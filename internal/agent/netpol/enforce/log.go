package enforce

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	rtnetlink "github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	logConfigure = unix.NFNL_SUBSYS_ULOG<<8 | 1

	configCommand, configMode, configThreshold = 1, 2, 5
	commandBind, copyPacket                    = 1, 2

	packetOutputLink, packetOutputPort                                      = 5, 7
	packetHeader, packetLink, packetBridgePort, packetPayload, packetPrefix = 1, 4, 6, 9, 10
	// headerBytes is enough of a packet for its ports.
	headerBytes = 128
)

// DeniedPacket is one that the rules have logged.
type DeniedPacket struct {
	agentapi.Flow
	Reason           string
	link, outputLink uint32
}

// Link names the link that it came by. It is empty if that has gone.
func (p DeniedPacket) Link() string { return linkName(p.link) }

// OutputLink names the link that it would have left by, if that was known.
func (p DeniedPacket) OutputLink() string { return linkName(p.outputLink) }

func linkName(index uint32) string {
	if found, err := rtnetlink.LinkByIndex(int(index)); err == nil {
		return found.Attrs().Name
	}
	return ""
}

// FollowDenied passes the denied packets that the rules log to handle, until ctx ends.
func FollowDenied(ctx context.Context, handle func(DeniedPacket)) error {
	log, err := OpenLog()
	if err != nil {
		return err
	}
	return log.Follow(ctx, handle)
}

// Log is the denied packets of one network namespace.
type Log struct{ conn *netlink.Conn }

// OpenLog starts to collect those of the caller's namespace.
func OpenLog() (*Log, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	settings, _ := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: configCommand, Data: []byte{commandBind}},
		{Type: configMode, Data: append(binary.BigEndian.AppendUint32(nil, headerBytes), copyPacket, 0)},
		{Type: configThreshold, Data: binary.BigEndian.AppendUint32(nil, 1)},
	})
	// A refusal comes back as an error, and packets may come before any other answer.
	_, err = conn.Send(netlink.Message{
		Header: netlink.Header{Type: logConfigure, Flags: netlink.Request},
		Data:   append(binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, nft.LogGroup), settings...),
	})
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("join group %d of the netfilter log: %w", nft.LogGroup, err)
	}
	return &Log{conn}, nil
}

// Follow passes the packets to handle until ctx ends, and closes the log.
func (l *Log) Follow(ctx context.Context, handle func(DeniedPacket)) (err error) {
	conn := l.conn
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for err == nil || errors.Is(err, unix.ENOBUFS) {
		var messages []netlink.Message
		messages, err = conn.Receive()
		for _, message := range messages {
			entry := kernel.Attributes(message.Data[min(4, len(message.Data)):])
			if header := entry.At(packetHeader); len(header) >= 2 {
				handle(DeniedPacket{
					Flow: parsePacket(binary.BigEndian.Uint16(header), entry.At(packetPayload)), Reason: entry.At(packetPrefix).Text(),
					link:       cmp.Or(entry.At(packetBridgePort).Number(), entry.At(packetLink).Number()),
					outputLink: cmp.Or(entry.At(packetOutputPort).Number(), entry.At(packetOutputLink).Number()),
				})
			}
		}
	}
	return fmt.Errorf("read group %d of the netfilter log: %w", nft.LogGroup, err)
}

// parsePacket reads as much as there is of a packet of an Ethernet type.
func parsePacket(etherType uint16, packet []byte) (flow agentapi.Flow) {
	end := func(at, size int) agentapi.End { return agentapi.End{Address: kernel.Addr(packet[at : at+size])} }
	var number byte
	var transport []byte
	switch {
	case etherType == unix.ETH_P_ARP && len(packet) >= 28:
		return agentapi.Flow{From: end(14, 4), To: end(24, 4), Protocol: "arp"}
	case etherType == unix.ETH_P_IP && len(packet) >= 20:
		flow.From, flow.To, number = end(12, 4), end(16, 4), packet[9]
		if later := binary.BigEndian.Uint16(packet[6:])&0x1fff != 0; !later {
			transport = packet[min(len(packet), 4*int(packet[0]&0x0f)):]
		}
	case etherType == unix.ETH_P_IPV6 && len(packet) >= 40:
		flow.From, flow.To, number, transport = end(8, 16), end(24, 16), packet[6], packet[40:]
	default:
		return agentapi.Flow{Protocol: ledger.Protocol(fmt.Sprintf("ethernet-%#04x", etherType))}
	}
	if flow.Protocol = ledger.ProtocolOf(number); number == unix.IPPROTO_ICMP || number == unix.IPPROTO_ICMPV6 {
		if flow.Protocol = "icmp"; len(transport) >= 2 {
			flow.ICMPType, flow.ICMPCode = transport[0], transport[1]
		}
	} else if policy.HasPorts(number) && len(transport) >= 4 {
		flow.SourcePort, flow.Port = binary.BigEndian.Uint16(transport), binary.BigEndian.Uint16(transport[2:])
	}
	return flow
}
