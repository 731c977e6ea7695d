package nettest

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Reply is what a server made by Serve says to each client.
type Reply struct {
	// Name is the server's name.
	Name string
	// Peer is the client's address as the server saw it.
	Peer string
}

// Serve answers TCP and UDP on a port of every address, until the namespace ends.
func (n *Namespace) Serve(name string, port int) {
	n.t.Helper()
	n.ServeAt(name, ":"+strconv.Itoa(port))
}

// ServeAt is Serve on one address and port.
func (n *Namespace) ServeAt(name, address string) {
	n.t.Helper()
	greeting := func(peer net.Addr) []byte {
		return []byte(name + " " + netip.MustParseAddrPort(peer.String()).Addr().Unmap().String())
	}
	n.Must(func() error {
		if err := raiseLoopback(); err != nil {
			return err
		}
		listener, err := (&net.ListenConfig{Control: giveUpSoon}).Listen(context.Background(), "tcp", address)
		if err != nil {
			return err
		}
		socket, err := net.ListenPacket("udp", address)
		if err != nil {
			return err
		}
		n.sockets = append(n.sockets, listener.Close, socket.Close)
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_, _ = conn.Write(greeting(conn.RemoteAddr()))
				_ = conn.Close()
			}
		}()
		go func() {
			for _, peer, err := socket.ReadFrom(nil); err == nil; _, peer, err = socket.ReadFrom(nil) {
				_, _ = socket.WriteTo(greeting(peer), peer)
			}
		}()
		return nil
	})
}

// giveUpSoon bounds a server's retransmissions. A connection whose link is removed
// before it has closed would keep the namespace alive for minutes.
func giveUpSoon(_, _ string, socket syscall.RawConn) error {
	var err error
	controlErr := socket.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(Scaled(10*time.Second).Milliseconds()))
	})
	return cmp.Or(controlErr, err)
}

// Fetch asks a server made by Serve, over "tcp" or "udp", and waits at most timeout, scaled.
func (n *Namespace) Fetch(protocol, host string, port int, timeout time.Duration) (reply Reply, err error) {
	timeout = Scaled(timeout)
	err = n.Do(func() error {
		conn, err := net.DialTimeout(protocol, net.JoinHostPort(host, strconv.Itoa(port)), timeout)
		if err != nil {
			return err
		}
		defer conn.Close()
		if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
			return err
		}
		if protocol == "udp" {
			if _, err := conn.Write([]byte("?")); err != nil {
				return err
			}
		}
		text := make([]byte, 512)
		size, err := io.ReadAtLeast(conn, text, 1)
		if err != nil {
			return fmt.Errorf("read from %s: %w", conn.RemoteAddr(), err)
		}
		reply.Name, reply.Peer, _ = strings.Cut(string(text[:size]), " ")
		return nil
	})
	return reply, err
}

// Reaches fails the test unless the server called name answers one TCP
// connection. It returns the source address that the server saw.
func (n *Namespace) Reaches(name, host string, port int) string {
	n.t.Helper()
	reply, err := n.Fetch("tcp", host, port, 10*time.Second)
	if err != nil || reply.Name != name {
		n.t.Fatalf("%s port %d: got an answer from %q (%v), want %q", host, port, reply.Name, err, name)
	}
	return reply.Peer
}

// CannotReach fails the test if a TCP connection is answered.
func (n *Namespace) CannotReach(host string, port int) {
	n.t.Helper()
	if reply, err := n.Fetch("tcp", host, port, 300*time.Millisecond); err == nil {
		n.t.Fatalf("%s port %d: %q answered, want nobody", host, port, reply.Name)
	}
}
