package kernel

import (
	"context"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Event is a message that the kernel sends when something changes.
type Event struct {
	// Type is an RTM_ or NFT_MSG_ number, or Overrun.
	Type uint16
	// Sender is the netlink port whose request caused the change, if the kernel says so.
	Sender uint32
	// Data is valid only until the handler returns.
	Data []byte
}

// Overrun is the type of the Event which says that any number of events have been lost.
const Overrun = unix.NLMSG_OVERRUN

// Watch passes the events of some netlink groups to handle, on another goroutine,
// until ctx ends. It misses no change that is made after it returns.
func Watch(ctx context.Context, protocol int, groups []int, handle func(Event)) error {
	config := netlink.Config{MessageBufferSize: 32 << 10}
	for _, group := range groups {
		config.Groups |= 1 << (group - 1)
	}
	conn, err := netlink.Dial(protocol, &config)
	if err != nil {
		return fmt.Errorf("listen to the kernel's events: %w", err)
	}
	// The events of a large transaction come all at once. The buffer only takes memory while it is in use.
	_ = conn.SetReadBuffer(4 << 20)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go func() {
		for ctx.Err() == nil {
			for message, err := range conn.ReceiveIter() {
				if err != nil {
					message.Header.Type = Overrun
				}
				handle(Event{Type: uint16(message.Header.Type), Sender: message.Header.PID, Data: message.Data})
			}
		}
	}()
	return nil
}
