package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Accounting makes new entries count their bytes.
const Accounting kernel.Sysctl = "net/netfilter/nf_conntrack_acct"

// Report is what the kernel says of an entry, in an event or in a dump.
type Report struct {
	Entry
	ID uint32
	// Ended says that the entry has been deleted. Open is set in a dump, unless it is of a TCP connection that is not established.
	Ended, Open bool
	// Sent and Received are the client's bytes. They are zero without Accounting.
	Sent, Received uint64
}

func reportOf(found kernel.Attributes) Report {
	bytes := func(direction uint16) uint64 {
		if raw := found.At(direction, nl.CTA_COUNTERS_BYTES); len(raw) == 8 {
			return binary.BigEndian.Uint64(raw)
		}
		return 0
	}
	return Report{Entry: entryOf(found), ID: found.At(nl.CTA_ID).Number(), Sent: bytes(nl.CTA_COUNTERS_ORIG), Received: bytes(nl.CTA_COUNTERS_REPLY)}
}

// Each passes every entry to visit.
func Each(visit func(Report)) error {
	const established = 3
	return Filter{}.dump(func(message []byte) {
		found := kernel.Attributes(message[nl.SizeofNfgenmsg:])
		report, state := reportOf(found), found.At(nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE)
		report.Open = report.Protocol != ledger.TCP || len(state) == 1 && state[0] == established
		visit(report)
	})
}

// Events is the kernel's queue of the entries that are made and deleted.
//
// The socket is not in Go's poller, so the kernel has nobody to wake for each event. That would be a cost of the packet that
// starts the connection.
type Events struct {
	fd     int
	buffer []byte
}

// queueBytes holds about 8,000 events. The queue takes memory only while it is in use.
const queueBytes = 4 << 20

// Listen starts to queue the events.
func Listen() (*Events, error) {
	// A request loads the modules, and a subscription does not.
	if err := (Filter{Family: kernel.IPv4, Protocol: ledger.SCTP, Port: 1}).dump(func([]byte) {}); err != nil {
		return nil, err
	}
	const events kernel.Sysctl = "net/netfilter/nf_conntrack_events"
	if value, err := events.Get(); err != nil {
		return nil, fmt.Errorf("the kernel needs CONFIG_NF_CONNTRACK_EVENTS: %w", err)
	} else if value == "0" {
		return nil, errors.New("conntrack's events are off; run: sysctl net.netfilter.nf_conntrack_events=1")
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueBytes) // In a user namespace, rmem_max is the limit.
	}
	const groups = 1<<(unix.NFNLGRP_CONNTRACK_NEW-1) | 1<<(unix.NFNLGRP_CONNTRACK_DESTROY-1)
	if err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_NO_ENOBUFS, 1),
		unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}),
	); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("listen to conntrack's events: %w", err)
	}
	return &Events{fd: fd, buffer: make([]byte, 4096)}, nil
}

// Close ends the subscription.
func (e *Events) Close() { _ = unix.Close(e.fd) }

// Wait reports whether the queue has an event, or gets one within a timeout.
func (e *Events) Wait(timeout time.Duration) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(e.fd), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
	return ready > 0
}

// Read passes the queued events to handle, up to a limit. It does not wait for more.
func (e *Events) Read(limit int, handle func(Report)) error {
	const start = unix.SizeofNlMsghdr + nl.SizeofNfgenmsg
	for range limit {
		size, err := unix.Read(e.fd, e.buffer)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return nil
		case err != nil:
			return fmt.Errorf("read conntrack's events: %w", err)
		case size > start:
			report := reportOf(e.buffer[start:size])
			report.Ended = binary.NativeEndian.Uint16(e.buffer[4:])&0xff == nl.IPCTNL_MSG_CT_DELETE
			handle(report)
		}
	}
	return nil
}

// Overflows returns how many events have found the queue full. The number wraps around.
func (e *Events) Overflows() uint32 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	// This cannot fail from Linux 4.12.
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(e.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info[unix.SK_MEMINFO_DROPS]
}
