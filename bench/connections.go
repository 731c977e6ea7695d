package main

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// connectionRate returns how many thousand TCP connections a second the client opens and resets, one after another.
func (p podPair) connectionRate() (float64, error) { return p.connectionRateVia(netip.AddrPort{}, 0) }

// connectionRateVia has the server listen on a port, and the client connect to the address that leads there, if that is set.
// One thread makes bare system calls for both ends, so that nearly all of the time is the kernel's.
func (p podPair) connectionRateVia(front netip.AddrPort, port int) (rate float64, err error) {
	var listener int
	if err := p.server.Do(func() (err error) {
		listener, err = blockingSocket()
		return err
	}); err != nil {
		return 0, err
	}
	defer unix.Close(listener)
	if err := errors.Join(unix.Bind(listener, &unix.SockaddrInet4{Addr: p.address.As4(), Port: port}), unix.Listen(listener, 1)); err != nil {
		return 0, fmt.Errorf("listen: %w", err)
	}
	address, err := unix.Getsockname(listener)
	if err != nil {
		return 0, err
	}
	if front.IsValid() {
		address = &unix.SockaddrInet4{Addr: front.Addr().As4(), Port: int(front.Port())}
	}
	err = p.client.Do(func() error {
		count, start := 0, time.Now()
		for ; time.Since(start) < streamTime; count++ {
			if err := connectOnce(listener, address); err != nil {
				return fmt.Errorf("connect: %w", err)
			}
		}
		rate = float64(count) / milliseconds(time.Since(start))
		return nil
	})
	return rate, err
}

// blockingSocket returns a socket whose calls block until a timeout.
func blockingSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	limit := unix.NsecToTimeval(streamTimeout.Nanoseconds())
	return fd, unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &limit)
}

func connectOnce(listener int, address unix.Sockaddr) error {
	client, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer unix.Close(client)
	if err := unix.Connect(client, address); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	for {
		accepted, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
		if err == nil {
			// A reset leaves no socket in TIME_WAIT.
			return errors.Join(unix.SetsockoptLinger(accepted, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), unix.Close(accepted))
		} else if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
