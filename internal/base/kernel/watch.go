package kernel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Event is a message that the kernel sends when something changes.
type Event struct {
	// Type is an RTM_ or NFT_MSG_ number, or Overrun.
	Type uint16
	// Sender is the netlink port whose request caused it, where the kernel tells.
	Sender uint32
	// Data is valid only during the call that it is passed to.
	Data []byte
}

// Overrun is the type of a Notice that stands for any number of lost ones.
const Overrun = unix.NLMSG_OVERRUN

// Watch passes the notices of some netlink groups to heed, on another goroutine,
// until ctx ends. It misses no change that is made after it returns.
func Watch(ctx context.Context, protocol int, groups []int, handle func(Event)) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return fmt.Errorf("open a netlink socket: %w", err)
	}
	socket, address := os.NewFile(uintptr(fd), "netlink"), &unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, group := range groups {
		address.Groups |= 1 << (group - 1)
	}
	// A large transaction comes all at once. The room is only taken while it is needed.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20)
	if err := unix.Bind(fd, address); err != nil {
		return errors.Join(fmt.Errorf("listen to the kernel's notices: %w", err), socket.Close())
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	go func() {
		for buffer := make([]byte, 32<<10); ctx.Err() == nil; {
			size, readErr := socket.Read(buffer)
			messages, err := syscall.ParseNetlinkMessage(buffer[:size])
			if readErr != nil || err != nil {
				handle(Event{Type: Overrun})
			}
			for _, message := range messages {
				handle(Event{Type: message.Header.Type, Sender: message.Header.Pid, Data: message.Data})
			}
		}
	}()
	return nil
}
