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
	p.Node.T.Helper()
	p.TalksTo(to)
	return startStreamOf(p, to, 0, 1)
}

// startStreamOf is startStream for datagrams of a size, to the pod's address of that index.
func startStreamOf(p *nettest.Pod, to *nettest.Pod, address, size int) (end func()) {
	t := p.Node.T
	t.Helper()
	var inbox *net.UDPConn
	var conn net.Conn
	to.Must(func() (err error) {
		inbox, err = net.ListenUDP("udp", new(net.UDPAddr))
		return err
	})
	p.Must(func() (err error) {
		conn, err = net.DialUDP("udp", nil, &net.UDPAddr{IP: net.ParseIP(to.Result.Addr(address)), Port: inbox.LocalAddr().(*net.UDPAddr).Port})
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
			_, _ = conn.Write(make([]byte, size))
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
			t.Errorf("%s to %s at %s: %d packets were lost, after %d had arrived", p.ID, to.ID, to.Result.Addr(address), lost, sent)
		}
	}
}
