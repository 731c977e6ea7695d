package main

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// errNoSCTP means that the kernel has no SCTP sockets, and so leaves SCTP's packets to raw ones.
var errNoSCTP = errors.New("the kernel has no SCTP")

// open returns a socket, and the address as its calls take it.
func open(protocol string, address netip.AddrPort) (fd int, _ unix.Sockaddr, err error) {
	if !address.Addr().Is4() {
		return 0, nil, fmt.Errorf("%s is not an IPv4 address", address.Addr())
	}
	switch protocol {
	case "tcp":
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	case "udp":
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	case "sctp":
		if fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_SCTP); errors.Is(err, unix.EPROTONOSUPPORT) {
			err = errNoSCTP
		}
	default:
		err = fmt.Errorf("the protocol %q is not tcp, udp or sctp", protocol)
	}
	return fd, &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())}, err
}
