package probe

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// echo is one ping that must not be fragmented. size is that of its whole IP packet.
type echo struct {
	// from is set where the ping must be routed as the tunnel's own packets are.
	from, to netip.Addr
	// link, if set, is the index of the link that the ping must leave by.
	link     int
	size     int
	answered atomic.Bool
}

const (
	// Small is a size that every link carries.
	Small = 68
	tries = 3
	// wait is how long the answers to one try may take.
	wait = 400 * time.Millisecond
)

// ping sends echoes of one family until each is answered or has had its tries.
func ping(ctx context.Context, family kernel.Family, echoes []*echo) error {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		// This sets the don't-fragment bit, and ignores what the kernel has learnt of the path.
		level, option := kernel.Pick(family, unix.SOL_IP, unix.SOL_IPV6), kernel.Pick(family, unix.IP_MTU_DISCOVER, unix.IPV6_MTU_DISCOVER)
		_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, unix.IP_PMTUDISC_PROBE) })
		return err
	}}
	socket, err := config.ListenPacket(ctx, kernel.Pick(family, "ip4:1", "ip6:58"), family.Any().String())
	if err != nil {
		return fmt.Errorf("open a socket for pings: %w", err)
	}
	// Each echo carries the token and its own index.
	token := []byte(rand.Text()[:8])
	request := kernel.Pick[icmp.Type](family, ipv4.ICMPTypeEcho, ipv6.ICMPTypeEchoRequest)
	reply := kernel.Pick[icmp.Type](family, ipv4.ICMPTypeEchoReply, ipv6.ICMPTypeEchoReply)
	var listener sync.WaitGroup
	defer listener.Wait()
	defer socket.Close()
	listener.Go(func() {
		for buffer := make([]byte, 64<<10); ; {
			size, _, err := socket.ReadFrom(buffer)
			if err != nil {
				return
			}
			if message, err := icmp.ParseMessage(reply.Protocol(), buffer[:size]); err == nil && message.Type == reply {
				data := message.Body.(*icmp.Echo).Data
				if len(data) >= 12 && slices.Equal(data[:8], token) && int(binary.BigEndian.Uint32(data[8:])) < len(echoes) {
					echoes[binary.BigEndian.Uint32(data[8:])].answered.Store(true)
				}
			}
		}
	})
	pending := func() bool { return slices.ContainsFunc(echoes, func(e *echo) bool { return !e.answered.Load() }) }
	for try := 0; try < tries && pending(); try++ {
		for i, e := range echoes {
			if e.answered.Load() || ctx.Err() != nil {
				continue
			}
			data := make([]byte, e.size-kernel.Pick(family, 20, 40)-8)
			binary.BigEndian.PutUint32(data[copy(data, token):], uint32(i))
			body := &icmp.Echo{ID: int(binary.BigEndian.Uint16(token)), Seq: i, Data: data}
			packet, _ := (&icmp.Message{Type: request, Body: body}).Marshal(nil)
			// A ping that cannot be sent goes unanswered, and that is the result to report.
			_ = socket.SetWriteDeadline(time.Now().Add(10 * time.Millisecond))
			source := kernel.Pick(family,
				(&ipv4.ControlMessage{Src: e.from.AsSlice(), IfIndex: e.link}).Marshal(),
				(&ipv6.ControlMessage{Src: e.from.AsSlice(), IfIndex: e.link}).Marshal())
			_, _, _ = socket.(*net.IPConn).WriteMsgIP(packet, source, &net.IPAddr{IP: e.to.AsSlice()})
			if i%16 == 15 {
				time.Sleep(time.Millisecond) // A burst would overflow the socket with answers.
			}
		}
		for deadline := time.Now().Add(wait); pending() && ctx.Err() == nil && time.Now().Before(deadline); {
			time.Sleep(5 * time.Millisecond)
		}
	}
	return ctx.Err()
}
