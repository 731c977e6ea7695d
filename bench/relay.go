package main

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The baseline for the udp back end: a relay that moves one packet with each call.
// It is given every other advantage: a blocking thread each way, a connected
// socket with buffers as large as Cleat's, and no table, checks or TTL.

const (
	// relayArgument makes this program the relay, which has a process of its own as the agent does.
	relayArgument = "plain-relay"
	relayPort     = 8285
	relayBuffer   = 4 << 20
)

// startRelay makes a TUN device on the host, and relays between it and the peer until t closes.
func startRelay(t *nettest.Program, h *nettest.Host, device string, local, peer netip.Addr) {
	var tun, socket *os.File
	h.Must(func() (err error) {
		if tun, err = openTUN(device); err == nil {
			socket, err = dialRelay(local, peer)
		}
		return err
	})
	defer tun.Close()
	defer socket.Close()
	cmd := exec.Command("/proc/self/exe", relayArgument)
	cmd.ExtraFiles, cmd.Stderr = []*os.File{tun, socket}, os.Stderr
	lifeline, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatalf("start the plain relay: %v", err)
	}
	t.Cleanup(func() { _, _ = lifeline.Close(), cmd.Wait() })
}

func openTUN(name string) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err == nil {
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err != nil {
		return nil, fmt.Errorf("make the TUN device %s: %w", name, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

func dialRelay(local, peer netip.Addr) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, relayBuffer),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, relayBuffer),
			unix.Bind(fd, &unix.SockaddrInet4{Addr: local.As4(), Port: relayPort}),
			unix.Connect(fd, &unix.SockaddrInet4{Addr: peer.As4(), Port: relayPort}))
	}
	if err != nil {
		return nil, fmt.Errorf("open the relay's socket at %s: %w", local, err)
	}
	return os.NewFile(uintptr(fd), "socket"), nil
}

// runRelay is the relay's process. It ends with its standard input.
func runRelay() {
	const tun, socket = 3, 4
	move := func(from, to int) {
		for packet := make([]byte, 1<<16); ; {
			// Errors are those of single packets, such as one sent before the peer was listening.
			if size, err := unix.Read(from, packet); err == nil {
				_, _ = unix.Write(to, packet[:size])
			} else if errors.Is(err, unix.EBADFD) || errors.Is(err, unix.EBADF) {
				return
			}
		}
	}
	go move(tun, socket)
	go move(socket, tun)
	_, _ = io.Copy(io.Discard, os.Stdin)
}
