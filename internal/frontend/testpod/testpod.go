// Package testpod is both ends of the connections of `kubectl cleat test`. It needs no privileges.
package testpod

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// nameBytes is the size of the start of each answer, which has the server's host name.
const nameBytes = 64

// dontFragment also has the kernel ignore what it has learnt of the path, so that a packet is as large as the link allows.
func dontFragment(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) {
		// A socket takes at least one of them.
		_ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE)
		_ = unix.SetsockoptInt(int(fd), unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE)
	})
}

// Serve answers until ctx ends. The answer to a datagram is as large as that, so the server amplifies nothing.
func Serve(ctx context.Context) error {
	hostname, err := os.Hostname()
	name, address := make([]byte, nameBytes), fmt.Sprint(":", query.TestPort)
	copy(name, hostname)
	streams, streamsErr := net.Listen("tcp", address)
	datagrams, datagramsErr := (&net.ListenConfig{Control: dontFragment}).ListenPacket(ctx, "udp", address)
	if err := errors.Join(err, streamsErr, datagramsErr); err != nil {
		return err
	}
	failure := make(chan error, 2)
	go func() {
		for {
			conn, err := streams.Accept()
			if err != nil {
				failure <- err
				return
			}
			_, _ = conn.Write(name)
			_ = conn.Close()
		}
	}()
	go func() {
		for buffer := make([]byte, 64<<10); ; {
			size, client, err := datagrams.ReadFrom(buffer)
			if err != nil {
				failure <- err
				return
			}
			copy(buffer, name)
			_, _ = datagrams.WriteTo(buffer[:size], client)
		}
	}()
	select {
	case <-ctx.Done():
	case err = <-failure:
	}
	return errors.Join(err, streams.Close(), datagrams.Close())
}

// Send makes all attempts at once. Each is repeated until it succeeds or its time is up.
func Send(ctx context.Context, attempts []query.Attempt) []query.Outcome {
	outcomes := make([]query.Outcome, len(attempts))
	var running sync.WaitGroup
	for i, attempt := range attempts {
		running.Go(func() {
			for deadline, timeout := time.Now().Add(attempt.Timeout), 500*time.Millisecond; ; timeout = min(2*timeout, 3*time.Second) {
				outcome, err := try(ctx, attempt, timeout)
				if err == nil && attempt.NotFrom != "" && outcome.Server == attempt.NotFrom {
					err = errors.New("only the client's own pod answers")
				}
				if outcomes[i] = outcome; err == nil {
					return
				} else if time.Now().After(deadline) || ctx.Err() != nil {
					outcomes[i].Error = describe(err)
					return
				}
				time.Sleep(100 * time.Millisecond)
			}
		})
	}
	running.Wait()
	return outcomes
}

// describe leaves out the addresses, which the caller knows.
func describe(err error) string {
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return lookup.Error()
	} else if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
		return "no answer"
	} else if number, ok := errors.AsType[syscall.Errno](err); ok {
		return number.Error()
	}
	return err.Error()
}

func try(ctx context.Context, attempt query.Attempt, timeout time.Duration) (outcome query.Outcome, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if attempt.Method == query.Resolve {
		outcome.Addresses, err = net.DefaultResolver.LookupHost(ctx, attempt.Target)
		return outcome, err
	}
	network, dialer := "tcp", net.Dialer{}
	if attempt.Method == query.UDP || attempt.Method == query.FullSize {
		network, dialer.Control = "udp", dontFragment
	}
	conn, err := dialer.DialContext(ctx, network, attempt.Target)
	if err != nil {
		return outcome, err
	}
	defer conn.Close()
	if attempt.Method == query.Connect {
		return outcome, nil
	}
	payload := make([]byte, nameBytes)
	if attempt.Method == query.FullSize {
		local := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
		if outcome.Size, err = mtuAt(local); err != nil {
			return outcome, err
		}
		payload = make([]byte, outcome.Size-kernel.Pick(kernel.FamilyOf(local), 20, 40)-8)
	}
	if err = conn.SetDeadline(time.Now().Add(timeout)); err == nil && network == "udp" {
		_, err = conn.Write(payload)
	}
	if err == nil {
		_, err = io.ReadFull(conn, payload)
	}
	outcome.Server = string(bytes.TrimRight(payload[:nameBytes], "\x00"))
	return outcome, err
}

// mtuAt returns the MTU of the link that has an address.
func mtuAt(addr netip.Addr) (int, error) {
	links, err := net.Interfaces()
	for _, link := range links {
		addresses, _ := link.Addrs()
		if slices.ContainsFunc(addresses, func(one net.Addr) bool { return kernel.Addr(one.(*net.IPNet).IP) == addr }) {
			return link.MTU, nil
		}
	}
	return 0, errors.Join(err, fmt.Errorf("no link has the address %s", addr))
}
