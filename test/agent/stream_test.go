package agent

import (
	"net"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// startStream sends a datagram every few milliseconds, for a minute at most. The
// function that it returns ends that, and requires that every one has arrived.
func startStream(p *nettest.Pod, to *nettest.Pod) (end func()) {
	t := p.Node.T
	t.Helper()
	p.TalksTo(to)
	var inbox *net.UDPConn
	var conn net.Conn
	to.Must(func() (err error) {
		inbox, err = net.ListenUDP("udp4", new(net.UDPAddr))
		return err
	})
	p.Must(func() (err error) {
		conn, err = net.DialUDP("udp4", nil, &net.UDPAddr{IP: net.ParseIP(to.Result.Addr(0)), Port: inbox.LocalAddr().(*net.UDPAddr).Port})
		return err
	})
	var ending atomic.Bool
	t.Cleanup(func() { ending.Store(true) })
	var sent, lost int
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		defer inbox.Close()
		defer conn.Close()
		// Each waits for the last, so that a busy machine overflows no buffer.
		for ; sent < 30000 && !ending.Load(); sent++ {
			_ = inbox.SetDeadline(time.Now().Add(nettest.Scaled(5 * time.Second)))
			_, _ = conn.Write([]byte("."))
			if _, err := inbox.Read(make([]byte, 1)); err != nil {
				lost++
				return
			}
			time.Sleep(nettest.Scaled(2 * time.Millisecond))
		}
	}()
	return func() {
		t.Helper()
		ending.Store(true)
		if <-ended; lost > 0 || sent == 0 {
			t.Errorf("%s to %s: %d packets were lost, after %d had arrived", p.ID, to.ID, lost, sent)
		}
	}
}
