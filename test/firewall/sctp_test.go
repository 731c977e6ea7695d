//go:build vm

package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// sctpPort is the host port.
const sctpPort = 8080

// sctpSocket opens a socket in a namespace for at's family, and returns at as the kernel takes it.
func sctpSocket(t *testing.T, in *nettest.Namespace, at netip.AddrPort) (socket *os.File, address unix.Sockaddr) {
	t.Helper()
	domain := unix.AF_INET6
	address = &unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())}
	if at.Addr().Is4() {
		domain, address = unix.AF_INET, &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	in.Must(func() error {
		fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		if err != nil {
			return fmt.Errorf("open an SCTP socket: %w", err)
		}
		socket = os.NewFile(uintptr(fd), "sctp")
		return nil
	})
	t.Cleanup(func() { _ = socket.Close() })
	return socket, address
}

// serveSCTP greets each client of port 80 with the pod's ID and the client's address.
// The sockets keep the pod's namespace alive until stop is called.
func (p *pod) serveSCTP() (stop func()) {
	t := p.host.t
	t.Helper()
	var sockets []*os.File
	for _, f := range p.network.stack() {
		socket, address := sctpSocket(t, p.Namespace, netip.AddrPortFrom(netip.MustParseAddr(p.addr(f)), 80))
		sockets = append(sockets, socket)
		raw, _ := socket.SyscallConn()
		var err error
		if _ = raw.Control(func(fd uintptr) { err = errors.Join(unix.Bind(int(fd), address), unix.Listen(int(fd), 8)) }); err != nil {
			t.Fatalf("listen in %s: %v", p.ID, err)
		}
		go func() {
			_ = raw.Read(func(fd uintptr) (done bool) {
				for {
					conn, peer, err := unix.Accept4(int(fd), unix.SOCK_CLOEXEC)
					if err != nil {
						return false
					}
					_, _ = unix.Write(conn, []byte(p.ID+" "+addrOf(peer).String()))
					_ = unix.Close(conn)
				}
			})
		}()
	}
	return func() {
		for _, socket := range sockets {
			_ = socket.Close()
		}
	}
}

func addrOf(address unix.Sockaddr) netip.Addr {
	if address, ok := address.(*unix.SockaddrInet4); ok {
		return netip.AddrFrom4(address.Addr)
	}
	return netip.AddrFrom16(address.(*unix.SockaddrInet6).Addr)
}

func fetchSCTP(t *testing.T, from *nettest.Namespace, host string) (reply nettest.Reply, err error) {
	t.Helper()
	socket, address := sctpSocket(t, from, netip.AddrPortFrom(netip.MustParseAddr(host), sctpPort))
	defer socket.Close()
	_ = socket.SetDeadline(time.Now().Add(nettest.Scaled(10 * time.Second)))
	raw, _ := socket.SyscallConn()
	if _ = raw.Control(func(fd uintptr) { err = unix.Connect(int(fd), address) }); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return reply, err
	}
	text := make([]byte, 512)
	size, err := socket.Read(text)
	// A refusal wakes the poller with an error and nothing to read, so Go does not fetch its cause.
	_ = raw.Control(func(fd uintptr) {
		if cause, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); err != nil && cause != 0 {
			err = unix.Errno(cause)
		}
	})
	reply.Name, reply.Peer, _ = strings.Cut(string(text[:size]), " ")
	return reply, err
}

// reachesBySCTP returns the source address that the server saw.
func reachesBySCTP(t *testing.T, from *nettest.Namespace, name, host string) string {
	t.Helper()
	reply, err := fetchSCTP(t, from, host)
	if err != nil || reply.Name != name {
		t.Fatalf("%s SCTP port %d: got an answer from %q (%v), want %q", host, sctpPort, reply.Name, err, name)
	}
	return reply.Peer
}

func TestSCTPHostPorts(t *testing.T) {
	// The first socket loads the module, which can miss an address that another subtest adds meanwhile.
	sctpSocket(t, nettest.NewHost(t, nettest.Plugins).Namespace, netip.AddrPortFrom(netip.IPv4Unspecified(), 0))
	onEachDriver(t, func(t *testing.T, h *host) {
		n, signalling := network{}, mapping{port: sctpPort, protocol: "sctp"}
		// TCP's port of the same number is another port.
		server, neighbour := h.start("server", n, signalling), h.start("neighbour", n, tcp(sctpPort))
		stop := server.serveSCTP()
		server.must("CHECK")
		for _, f := range dualStack {
			wantSource(t, reachesBySCTP(t, h.Outside.Namespace, "server", f.host), f.outside)
			for _, from := range []*nettest.Namespace{h.Namespace, server.Namespace, neighbour.Namespace} {
				reachesBySCTP(t, from, "server", f.host)
			}
			h.Outside.Reaches("neighbour", f.host, sctpPort)
		}
		reachesBySCTP(t, h.Namespace, "server", "127.0.0.1")

		successor := h.newPod("heir", network{native: true, number: 1}, signalling)
		expect.Refused(t, successor.run("ADD"), portTaken, "server")
		stop()
		server.crash()
		successor.add().serveSCTP()
		for _, f := range dualStack {
			wantSource(t, reachesBySCTP(t, h.Outside.Namespace, "heir", f.host), f.outside)
		}
		h.del(server, neighbour, successor)
		h.wantNothingLeft()
		if reply, err := fetchSCTP(t, h.Outside.Namespace, v4.host); !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("after DEL: got %+v (%v), want a refusal", reply, err)
		}
	})
}
