// Package policytest has what the tests of NetworkPolicy share: random clusters, a naive reading of the specification, and real packets.
package policytest

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Flow is a connection's first packet.
type Flow struct {
	From, To netip.Addr
	Protocol ledger.Protocol
	Port     uint16
	// SourcePort is zero for any.
	SourcePort         uint16
	ICMPType, ICMPCode uint8
}

// Question returns it as the evaluator takes it.
func (f Flow) Question() agentapi.Flow {
	return agentapi.Flow{From: agentapi.End{Address: f.From}, To: agentapi.End{Address: f.To}, Protocol: f.Protocol, Port: f.Port,
		SourcePort: f.SourcePort, ICMPType: f.ICMPType, ICMPCode: f.ICMPCode}
}

func (f Flow) String() string {
	if f.Protocol == "icmp" {
		return fmt.Sprintf("%s -> %s icmp %d/%d", f.From, f.To, f.ICMPType, f.ICMPCode)
	} else if f.SourcePort != 0 {
		return fmt.Sprintf("%s port %d -> %s %d/%s", f.From, f.SourcePort, f.To, f.Port, f.Protocol)
	}
	return fmt.Sprintf("%s -> %s %d/%s", f.From, f.To, f.Port, f.Protocol)
}

// Probe is a flow that is sent from a namespace to a server that answers, and what should become of it.
type Probe struct {
	Flow
	Sender  *nettest.Namespace
	Allowed bool
}

const (
	answerTimeout = 15 * time.Second
	// silence is how long Send waits for wrong answers to denied probes, after the last allowed probe has been answered.
	silence = 40 * time.Millisecond
)

// Send sends all probes at once, and returns an error unless exactly the allowed ones are answered. A datagram is sent only once.
func Send(probes []Probe) error {
	sockets := make([]unix.PollFd, len(probes))
	defer func() {
		for _, socket := range sockets {
			if socket.Fd > 0 {
				_ = unix.Close(int(socket.Fd))
			}
		}
	}()
	bySender := map[*nettest.Namespace][]int{}
	for i, probe := range probes {
		bySender[probe.Sender] = append(bySender[probe.Sender], i)
	}
	for sender, indexes := range bySender {
		if err := sender.Do(func() error {
			for _, i := range indexes {
				if err := open(probes[i].Flow, &sockets[i]); err != nil {
					return fmt.Errorf("send %s: %w", probes[i].Flow, err)
				}
			}
			return nil
		}); err != nil {
			return err
		}
	}
	for i, probe := range probes {
		if probe.Allowed {
			await(sockets[i:i+1], nettest.Scaled(answerTimeout))
			if sockets[i].Revents == 0 {
				break
			}
		}
	}
	time.Sleep(nettest.Scaled(silence))
	await(sockets, 0)
	var wrong []string
	for i, socket := range sockets {
		switch errno, _ := unix.GetsockoptInt(int(socket.Fd), unix.SOL_SOCKET, unix.SO_ERROR); {
		case errno != 0:
			wrong = append(wrong, fmt.Sprintf("%s: %v", probes[i].Flow, unix.Errno(errno)))
		case (socket.Revents != 0) != probes[i].Allowed:
			wrong = append(wrong, fmt.Sprintf("%s: answered = %t", probes[i].Flow, !probes[i].Allowed))
		}
	}
	if len(wrong) > 0 {
		return fmt.Errorf("%d of %d probes went wrong:\n%s", len(wrong), len(probes), strings.Join(wrong[:min(len(wrong), 12)], "\n"))
	}
	return nil
}

func await(sockets []unix.PollFd, timeout time.Duration) {
	for deadline := time.Now().Add(timeout); ; {
		if _, err := unix.Poll(sockets, int(max(0, time.Until(deadline).Milliseconds()))); !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// sent counts the probes. Each has its own source port, so that none matches an existing conntrack entry.
var sent atomic.Uint32

func open(flow Flow, socket *unix.PollFd) error {
	if flow.Protocol == "icmp" {
		return ping(flow, socket)
	}
	kind, events := unix.SOCK_STREAM, int16(unix.POLLOUT)
	if flow.Protocol == "udp" {
		kind, events = unix.SOCK_DGRAM, unix.POLLIN
	}
	family, source := SocketAddress(flow.From, cmp.Or(flow.SourcePort, uint16(10000+sent.Add(1)%22000)))
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(flow.Protocol.Number()))
	if err != nil {
		return err
	}
	*socket = unix.PollFd{Fd: int32(fd), Events: events}
	if flow.SourcePort != 0 {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	if err := errors.Join(err, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		unix.Bind(fd, source)); err != nil {
		return err
	}
	_, destination := SocketAddress(flow.To, flow.Port)
	if err = unix.Connect(fd, destination); errors.Is(err, unix.EINPROGRESS) {
		return nil
	} else if err == nil && kind == unix.SOCK_DGRAM {
		if _, err = unix.Write(fd, []byte("?")); errors.Is(err, unix.EPERM) {
			return nil // The sender's own table has dropped it, so no answer will come.
		}
	}
	return err
}

// SocketAddress is an address and port as system calls take them, with its family.
func SocketAddress(addr netip.Addr, port uint16) (family int, _ unix.Sockaddr) {
	if addr.Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4(), Port: int(port)}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: addr.As16(), Port: int(port)}
}

// End is a pod or a machine that sends probes and answers them.
type End struct {
	*nettest.Namespace
	Addresses []netip.Addr
}

// Answer serves TCP and UDP on ports of each of its addresses.
func (e End) Answer(ports ...uint16) {
	for _, addr := range e.Addresses {
		for _, port := range ports {
			e.ServeAt("server", netip.AddrPortFrom(addr, port).String())
		}
	}
}

// Probes returns a probe for each family that the two ends share, and for each of TCP and UDP.
func (e End) Probes(to End, port uint16, allowed bool) (probes []Probe) {
	for _, source := range e.Addresses {
		for _, destination := range to.Addresses {
			for _, protocol := range []ledger.Protocol{"tcp", "udp"} {
				if source.Is4() == destination.Is4() {
					probes = append(probes, Probe{Flow{From: source, To: destination, Protocol: protocol, Port: port}, e.Namespace, allowed})
				}
			}
		}
	}
	return probes
}

// Addresses parses IP addresses, and panics on an invalid one.
func Addresses(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}
