// Package trace sends a request between the host, a container and the outside, and reports how far the request and its
// reply get.
//
// A request is a ping, or a SYN whose handshake is never completed, so no program sees it. Everything that the package
// creates belongs to a file descriptor, so it disappears with the process, however the process ends.
package trace

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Origin is where a request starts.
type Origin int

// The origins.
const (
	Host Origin = iota
	Container
	// Client is a machine on another of the host's links, which a temporary TUN device simulates.
	Client
)

// Request is a SYN, or a ping if To has no port.
type Request struct {
	Origin Origin
	From   netip.Addr
	To     netip.AddrPort
	// Size is the size of a ping's IP packet.
	Size int
}

// Result is what became of a request.
type Result struct {
	// Answered is set if the sender got a reply. Reset is set if that reply was the reset from a closed port.
	Answered, Reset bool
	// Unsent is why the sender's own kernel refused the request.
	Unsent error
	// Seen has each crossing of a link, in order within the host and within the container.
	Seen []Capture
}

const (
	// tries is large enough for a neighbour that answers only the second solicitation.
	tries = 4
	wait  = 500 * time.Millisecond
)

// A sender is the origin's end of a trace.
type sender interface {
	send() error
	// receive returns what has come from the destination, without waiting.
	receive() kind
	fd() int
	close()
}

// Run traces one request. The calling thread is in the host's namespace.
func Run(ctx context.Context, container *kernel.Namespace, r Request) (result Result, err error) {
	t := token(rand.Uint32() &^ 1)
	onHost, err := openTap(t)
	if err != nil {
		return result, err
	}
	defer onHost.close()
	var inside tap
	if err := container.Do(func() (err error) { inside, err = openTap(t); return err }); err != nil {
		return result, err
	}
	defer inside.close()

	var s sender
	switch r.Origin {
	case Host:
		s, err = openSocket(t, r)
	case Container:
		err = container.Do(func() (err error) { s, err = openSocket(t, r); return err })
	case Client:
		s, err = openTUN(t, r)
	}
	if err != nil {
		return result, err
	}
	defer s.close()

	for try := 0; try < tries && !result.Answered && ctx.Err() == nil; try++ {
		result.Unsent = s.send()
		answer, err := await(s)
		if err != nil {
			return result, err
		}
		result.Answered, result.Reset = answer != unrelated, answer == reset
	}
	result.Seen = append(onHost.drain(false), inside.drain(true)...)
	return result, ctx.Err()
}

func await(s sender) (kind, error) {
	for deadline := time.Now().Add(wait); ; {
		if answer := s.receive(); answer == reply || answer == reset {
			return answer, nil
		}
		left := time.Until(deadline)
		if left <= 0 {
			return unrelated, nil
		}
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(s.fd()), Events: unix.POLLIN}}, int(left.Milliseconds())+1)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return unrelated, fmt.Errorf("wait for a reply: %w", err)
		}
	}
}
