package main

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// The suite takes TIMEOUT for a denial, and any other output for a failure.
var (
	errTimeout = errors.New("TIMEOUT")
	errRefused = errors.New("REFUSED")
)

// connect succeeds if a server completes a handshake, or answers a datagram.
func connect(protocol string, server netip.AddrPort, timeout time.Duration) error {
	err := probe(protocol, server, timeout)
	switch {
	case err == nil, errors.Is(err, errTimeout):
		return err
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ENOPROTOOPT): // The second is ICMP's "protocol unreachable".
		return errRefused
	}
	return fmt.Errorf("OTHER: %w", err)
}

func probe(protocol string, server netip.AddrPort, timeout time.Duration) error {
	fd, address, err := open(protocol, server)
	if errors.Is(err, errNoSCTP) {
		return probeRawSCTP(server, timeout)
	} else if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.SetNonblock(fd, true); err != nil {
		return err
	}
	if err := unix.Connect(fd, address); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	events := int16(unix.POLLOUT)
	if protocol == "udp" {
		events = unix.POLLIN
		if _, err := unix.Write(fd, []byte("hostname\n")); err != nil {
			return err
		}
	}
	return await(fd, events, &timeout)
}

const pollInterval = 5 * time.Millisecond

// await waits for an event or an error on a socket, and takes the time from what is left.
//
// It counts intervals, and reads no clock. A busy machine that keeps the server from running keeps this program from
// running too, and that time does not count. So a time-out is never early, and a short one is safe.
func await(fd int, events int16, left *time.Duration) error {
	for *left > 0 {
		switch ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, int(pollInterval.Milliseconds())); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return err
		case ready == 0:
			*left -= pollInterval
		default:
			errno, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
			if errno != 0 {
				return unix.Errno(errno)
			}
			return err
		}
	}
	return errTimeout
}
