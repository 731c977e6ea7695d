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

// notice is the kernel's word of a change. It is read here with none of the agent's code.
type notice struct {
	syscall.NetlinkMessage
	at time.Time
}

// route returns the destination of a notice of this kind about a route that has a gateway.
func (n notice) route(kind uint16) (dst netip.Addr, _ bool) {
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

// learnt reports whether the notice is of the kernel's own ARP, which no program asked for.
func (n notice) learnt() bool {
	neighbour := n.Header.Type == unix.RTM_NEWNEIGH || n.Header.Type == unix.RTM_DELNEIGH
	return neighbour && n.Header.Pid == 0 && n.Data[0] != unix.AF_BRIDGE && binary.NativeEndian.Uint16(n.Data[8:])&unix.NUD_PERMANENT == 0
}

func (r remote) routed(n notice) bool {
	dst, _ := n.route(unix.RTM_NEWROUTE)
	return dst == r.subnet().Addr()
}

func (r remote) unrouted(n notice) bool {
	dst, _ := n.route(unix.RTM_DELROUTE)
	return dst == r.subnet().Addr()
}

// concerns reports whether a notice adds the node's route, or its neighbour or forwarding entry.
func (r remote) concerns(n notice) bool {
	return r.routed(n) || n.Header.Type == unix.RTM_NEWNEIGH && bytes.Contains(n.Data, r.mac())
}

// noticeLog queues the notices of a namespace.
type noticeLog struct {
	socket *os.File
	// queue is closed once failure is set.
	queue   chan notice
	failure error
}

// logNotices follows links, neighbours, and IPv4 addresses and routes.
func logNotices(in *nettest.Namespace) (*noticeLog, error) {
	return listen(in, unix.NETLINK_ROUTE, unix.RTMGRP_LINK|unix.RTMGRP_NEIGH|unix.RTMGRP_IPV4_IFADDR|unix.RTMGRP_IPV4_ROUTE)
}

func listen(in *nettest.Namespace, protocol int, groups uint32) (*noticeLog, error) {
	// There is room for all that the deletion and the repair of the tunnel cause.
	l := &noticeLog{queue: make(chan notice, 16*largeCluster)}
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

func (l *noticeLog) read() error {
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
			if n := (notice{message, time.Now()}); !n.learnt() {
				l.queue <- n
			}
		}
	}
}

func (l *noticeLog) close() { _ = l.socket.Close() }

// await returns the notices up to the first for which last is true.
func (l *noticeLog) await(last func(notice) bool) (seen []notice, _ error) {
	for timeout := time.After(time.Minute); ; {
		select {
		case n, open := <-l.queue:
			if !open {
				return nil, fmt.Errorf("read the kernel's notices: %w", l.failure)
			} else if seen = append(seen, n); last(n) {
				return seen, nil
			}
		case <-timeout:
			return nil, errors.New("the kernel did not follow within a minute")
		}
	}
}

// awaitRoutes returns the time by which routes to so many subnets were added.
func (l *noticeLog) awaitRoutes(count int) (at time.Time, err error) {
	added := map[netip.Addr]bool{}
	_, err = l.await(func(n notice) bool {
		if dst, ok := n.route(unix.RTM_NEWROUTE); ok {
			added[dst], at = true, n.at
		}
		return len(added) == count
	})
	return at, err
}

// drain returns the notices that come before a lull.
func (l *noticeLog) drain() (seen []notice) {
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
