package policytest

import (
	"encoding/binary"
	"errors"
	"math"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Ping returns the flow of an echo request. Linux answers one whatever its code. Two ends can have only one under way.
func Ping(from, to netip.Addr, code uint8) Flow {
	flow := Flow{From: from, To: to, Protocol: "icmp", ICMPType: 8, ICMPCode: code}
	if from.Is6() {
		flow.ICMPType = 128
	}
	return flow
}

// ping sends an echo request from a socket that takes nothing but the reply.
func ping(flow Flow, socket *unix.PollFd) error {
	const icmpFilter, echoReply, echoReplyV6 = 1, 0, 129
	family, source := SocketAddress(flow.From, 0)
	_, destination := SocketAddress(flow.To, 0)
	protocol := map[int]int{unix.AF_INET: unix.IPPROTO_ICMP, unix.AF_INET6: unix.IPPROTO_ICMPV6}[family]
	fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return err
	}
	*socket = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	if family == unix.AF_INET {
		err = unix.SetsockoptInt(fd, unix.SOL_RAW, icmpFilter, ^(1 << echoReply))
	} else {
		var blocked unix.ICMPv6Filter
		for i := range blocked.Data {
			blocked.Data[i] = math.MaxUint32
		}
		blocked.Data[echoReplyV6/32] &^= 1 << (echoReplyV6 % 32)
		err = unix.SetsockoptICMPv6Filter(fd, unix.SOL_ICMPV6, icmpFilter, &blocked)
	}
	if err := errors.Join(err, unix.Bind(fd, source), unix.Connect(fd, destination)); err != nil {
		return err
	}
	// Until now, the socket has taken the replies to other probes too.
	for err == nil {
		_, err = unix.Read(fd, make([]byte, 1))
	}
	// The identifier is too small for the checksum to carry. The kernel replaces the checksum of IPv6.
	kind, id := uint16(flow.ICMPType)<<8|uint16(flow.ICMPCode), uint16(sent.Add(1)%22000)
	var request []byte
	for _, word := range []uint16{kind, ^(kind + id), id, 0} {
		request = binary.BigEndian.AppendUint16(request, word)
	}
	if _, err = unix.Write(fd, request); errors.Is(err, unix.EPERM) {
		return nil
	}
	return err
}
