package main

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// serve answers every connection or datagram with a text, and returns only if it cannot go on.
func serve(protocol string, address netip.AddrPort, text string) error {
	fd, local, err := open(protocol, address)
	if errors.Is(err, errNoSCTP) {
		return serveRawSCTP(address.Port())
	} else if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.Bind(fd, local); err != nil {
		return fmt.Errorf("bind to %s: %w", address, err)
	}
	if protocol == "udp" {
		return answerDatagrams(fd, text)
	}
	return answerConnections(fd, text)
}

func answerDatagrams(fd int, text string) error {
	for {
		_, client, err := unix.Recvfrom(fd, make([]byte, 1), 0)
		if err != nil {
			return fmt.Errorf("receive: %w", err)
		}
		// The client reports an answer that is lost.
		_ = unix.Sendto(fd, []byte(text), 0, client)
	}
}

func answerConnections(fd int, text string) error {
	if err := unix.Listen(fd, unix.SOMAXCONN); err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	for {
		client, _, err := unix.Accept(fd)
		if errors.Is(err, unix.ECONNABORTED) {
			continue
		} else if err != nil {
			return fmt.Errorf("accept: %w", err)
		}
		// A client that only wanted the handshake has gone.
		_, _ = unix.Write(client, []byte(text))
		_ = unix.Close(client)
	}
}
