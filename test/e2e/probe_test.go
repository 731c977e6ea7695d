//go:build e2e

package e2e

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// An answer crosses no wire, so on a quiet machine it takes well under a millisecond.
	silence       = 100 * time.Millisecond
	answerTimeout = 10 * time.Second
	// closedPort has no server anywhere.
	closedPort = 99
)

// party is a pod or a host in whose network the test has sockets of its own, so that a probe starts no program.
type party struct {
	pod
	*nettest.Namespace
}

func (c *cluster) enter(p pod) party {
	c.t.Helper()
	record, err := os.ReadFile(c.dir + "/pid/" + p.node)
	c.require(err)
	process := "/proc/" + strings.Fields(string(record))[0]
	if p.netns == "" {
		return party{p, nettest.OpenNamespace(c.t, process+"/ns/net")}
	}
	return party{p, nettest.OpenNamespace(c.t, process+"/root"+p.netns)}
}

func (p party) dial(protocol, address string, port int, wait time.Duration) (conn net.Conn, err error) {
	err = p.Do(func() error {
		conn, err = net.DialTimeout(protocol, net.JoinHostPort(address, strconv.Itoa(port)), wait)
		return err
	})
	return conn, err
}

// sourceFor returns the address that the party's routes choose for a destination.
func (p party) sourceFor(address string) (string, error) {
	conn, err := p.dial("udp", address, closedPort, answerTimeout)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).IP.String(), nil
}

// answered makes one attempt by tcp, udp or icmp. Silence is no error, and at closedPort a refusal is an answer.
func (p party) answered(protocol, address string, port int, wait time.Duration) (bool, error) {
	var conn net.Conn
	var err error
	switch protocol {
	case "tcp":
		if conn, err = p.dial(protocol, address, port, wait); err == nil {
			_ = conn.Close()
		}
	case "udp":
		_, err = p.Fetch(protocol, address, port, wait)
	default:
		err = p.Do(func() error { return ping(address, wait) })
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return false, nil
	} else if port == closedPort && errors.Is(err, syscall.ECONNREFUSED) {
		return true, nil
	}
	return err == nil, err
}

// pings numbers the pings, so that none matches another's conntrack entry.
var pings atomic.Uint32

func ping(address string, wait time.Duration) error {
	network, request, reply := "ip4:1", uint16(8), byte(0)
	if strings.Contains(address, ":") {
		network, request, reply = "ip6:58", 128, 129
	}
	conn, err := net.DialIP(network, nil, &net.IPAddr{IP: net.ParseIP(address)})
	if err != nil {
		return err
	}
	defer conn.Close()
	// For IPv6 the kernel replaces the checksum.
	id := uint16(pings.Add(1) % 0x7000)
	echo, _ := binary.Append(nil, binary.BigEndian, [4]uint16{request << 8, ^(request<<8 + id), id, 0})
	_ = conn.SetDeadline(time.Now().Add(wait))
	for _, err = conn.Write(echo); err == nil; {
		packet := make([]byte, 128)
		if _, _, err = conn.ReadFrom(packet); packet[0] == reply && binary.BigEndian.Uint16(packet[4:]) == id {
			break
		}
	}
	return err
}

// probe is one attempt to connect, and what must come of it.
type probe struct {
	text              string
	from              party
	protocol, address string
	port              int
	allowed           bool
}

func (p probe) String() string { return fmt.Sprintf("%s (%s)", p.text, p.address) }

func (p probe) send() error {
	wait := silence
	if p.allowed {
		wait = answerTimeout
	}
	if got, err := p.from.answered(p.protocol, p.address, p.port, wait); err != nil {
		return fmt.Errorf("%s: %w", p, err)
	} else if got != p.allowed {
		return fmt.Errorf("%s: answered is %t, want %t", p, got, p.allowed)
	}
	return nil
}

func sendAll(probes []probe) error {
	errs := make([]error, len(probes))
	var sending sync.WaitGroup
	for i, p := range probes {
		sending.Go(func() { errs[i] = p.send() })
	}
	sending.Wait()
	return errors.Join(errs...)
}

// whileSending has a party send a datagram to closedPort of each address every few milliseconds, from before action until after it.
func (c *cluster) whileSending(from party, addresses []string, action func()) {
	c.t.Helper()
	var socket net.PacketConn
	c.require(from.Do(func() (err error) {
		socket, err = net.ListenPacket("udp", ":0")
		return err
	}))
	defer socket.Close()
	send := func() {
		for _, address := range addresses {
			_, _ = socket.WriteTo(nil, &net.UDPAddr{IP: net.ParseIP(address), Port: closedPort})
		}
	}
	var sending sync.WaitGroup
	var done atomic.Bool
	defer sending.Wait()
	defer done.Store(true)
	send()
	sending.Go(func() {
		for ; !done.Load(); time.Sleep(2 * time.Millisecond) {
			send()
		}
	})
	action()
}

// strays returns how many datagrams have come for a closed port since the party's network was made.
func (p party) strays() string {
	return p.Sh(`awk '$1 == "Udp:" && $3 != "NoPorts" {n += $3} $1 == "Udp6NoPorts" {n += $2} END {print n}' /proc/net/snmp /proc/net/snmp6`)
}
