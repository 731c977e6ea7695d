package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// kernelEvent is a netlink message that announces a change. It is read here with none of the agent's code.
type kernelEvent struct {
	syscall.NetlinkMessage
	at time.Time
}

// route returns the destination of an event of this kind about a route that has a gateway.
func (n kernelEvent) route(kind uint16) (dst netip.Addr, _ bool) {
	if n.Header.Type != kind {
		return dst, false
	}
	attributes, _ := syscall.ParseNetlinkRouteAttr(&n.NetlinkMessage)
	gateway := false
	for _, attribute := range attributes {
		if gateway = gateway || attribute.Attr.Type == unix.RTA_GATEWAY; attribute.Attr.Type == unix.RTA_DST {
			dst, _ = netip.AddrFromSlice(attribute.Value)
		}
	}
	return dst, gateway && dst.IsValid()
}

// learnt reports whether the event is of the kernel's own ARP, which no program asked for.
func (n kernelEvent) learnt() bool {
	neighbour := n.Header.Type == unix.RTM_NEWNEIGH || n.Header.Type == unix.RTM_DELNEIGH
	return neighbour && n.Header.Pid == 0 && n.Data[0] != unix.AF_BRIDGE && binary.NativeEndian.Uint16(n.Data[8:])&unix.NUD_PERMANENT == 0
}

func (r remote) routed(n kernelEvent) bool {
	dst, _ := n.route(unix.RTM_NEWROUTE)
	return dst == r.subnet().Addr()
}

func (r remote) unrouted(n kernelEvent) bool {
	dst, _ := n.route(unix.RTM_DELROUTE)
	return dst == r.subnet().Addr()
}

// concerns reports whether an event adds the node's route, or its neighbour or forwarding entry.
func (r remote) concerns(n kernelEvent) bool {
	return r.routed(n) || n.Header.Type == unix.RTM_NEWNEIGH && bytes.Contains(n.Data, r.mac())
}

// eventLog queues the events of a namespace.
type eventLog struct {
	socket *os.File
	// queue is closed once failure is set.
	queue   chan kernelEvent
	failure error
}

// logEvents follows links, neighbours, and IPv4 addresses and routes.
func logEvents(in *nettest.Namespace) (*eventLog, error) {
	return listen(in, unix.NETLINK_ROUTE, unix.RTMGRP_LINK|unix.RTMGRP_NEIGH|unix.RTMGRP_IPV4_IFADDR|unix.RTMGRP_IPV4_ROUTE)
}

func listen(in *nettest.Namespace, protocol int, groups uint32) (*eventLog, error) {
	// There is room for all that the deletion and the repair of the tunnel cause.
	l := &eventLog{queue: make(chan kernelEvent, 16*largeCluster)}
	err := in.Do(func() error {
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
		if err != nil {
			return err
		}
		l.socket = os.NewFile(uintptr(fd), "netlink")
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20), unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}))
	})
	if err != nil {
		return nil, fmt.Errorf("listen to the kernel: %w", err)
	}
	go func() {
		l.failure = l.read()
		close(l.queue)
	}()
	return l, nil
}

func (l *eventLog) read() error {
	for buffer := make([]byte, 32<<10); ; {
		size, err := l.socket.Read(buffer)
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(bytes.Clone(buffer[:size]))
		if err != nil {
			return err
		}
		for _, message := range messages {
			if n := (kernelEvent{message, time.Now()}); !n.learnt() {
				l.queue <- n
			}
		}
	}
}

func (l *eventLog) close() { _ = l.socket.Close() }

// await returns the events up to the first for which last is true.
func (l *eventLog) await(last func(kernelEvent) bool) (seen []kernelEvent, _ error) {
	for timeout := time.After(time.Minute); ; {
		select {
		case n, open := <-l.queue:
			if !open {
				return nil, fmt.Errorf("read the kernel's events: %w", l.failure)
			} else if seen = append(seen, n); last(n) {
				return seen, nil
			}
		case <-timeout:
			return nil, errors.New("the kernel did not follow within a minute")
		}
	}
}

// awaitRoutes returns the time by which routes to so many subnets were added.
func (l *eventLog) awaitRoutes(count int) (at time.Time, err error) {
	added := map[netip.Addr]bool{}
	_, err = l.await(func(n kernelEvent) bool {
		if dst, ok := n.route(unix.RTM_NEWROUTE); ok {
			added[dst], at = true, n.at
		}
		return len(added) == count
	})
	return at, err
}

// drain returns the events that come before a lull.
func (l *eventLog) drain() (seen []kernelEvent) {
	for {
		select {
		case n, open := <-l.queue:
			if !open {
				return seen // The next await says why.
			}
			seen = append(seen, n)
		case <-time.After(50 * time.Millisecond):
			return seen
		}
	}
}
