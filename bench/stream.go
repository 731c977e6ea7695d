package main

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// streamWarmUp lets TCP's window open before the clock starts.
	streamWarmUp = 20 * time.Millisecond
	streamTime   = 60 * time.Millisecond
	streamChunk  = 128 << 10
	// streamTimeout bounds a stream that stalls.
	streamTimeout = 10 * time.Second
)

// podPair is a pod and one that it can call.
type podPair struct {
	client, server *nettest.Container
	// address is the server's.
	address netip.Addr
}

// rates holds at least one rate, in any order.
type rates []float64

// quantile interpolates between the two nearest samples.
func (r rates) quantile(q float64) float64 {
	sorted, at := slices.Sorted(slices.Values(r)), q*float64(len(r)-1)
	low := int(at)
	return sorted[low] + (at-float64(low))*(sorted[min(low+1, len(r)-1)]-sorted[low])
}

func (r rates) median() float64 { return r.quantile(0.5) }

// confidence returns the 95% interval of the median, from the ranks alone.
func (r rates) confidence() (low, high float64) {
	margin := min(0.98/math.Sqrt(float64(len(r))), 0.5)
	return r.quantile(0.5 - margin), r.quantile(0.5 + margin)
}

// stream returns the Gbit/s that the server receives over one new TCP connection.
func (p podPair) stream() (float64, error) {
	sender, receiver, err := p.connect()
	if err != nil {
		return 0, err
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		for chunk := make([]byte, streamChunk); ; {
			if _, err := sender.Write(chunk); err != nil {
				return
			}
		}
	}()
	defer func() {
		// A reset leaves nothing queued to run into the next stream's time.
		_, _, _ = sender.SetLinger(0), sender.Close(), receiver.Close()
		<-sent
	}()
	if _, err := receive(receiver, streamWarmUp); err != nil {
		return 0, err
	}
	return receive(receiver, streamTime)
}

func (p podPair) connect() (sender, receiver *net.TCPConn, err error) {
	var listener *net.TCPListener
	if err := p.server.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(p.address, 0)))
		return err
	}); err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	if err := p.client.Do(func() error {
		conn, err := net.DialTimeout("tcp", listener.Addr().String(), streamTimeout)
		sender, _ = conn.(*net.TCPConn)
		return err
	}); err != nil {
		return nil, nil, err
	}
	_ = listener.SetDeadline(time.Now().Add(streamTimeout))
	if receiver, err = listener.AcceptTCP(); err != nil {
		_ = sender.Close()
		return nil, nil, err
	}
	return sender, receiver, nil
}

// receive reads for at least so long, and returns the Gbit/s.
func receive(conn net.Conn, duration time.Duration) (float64, error) {
	chunk, total, start := make([]byte, streamChunk), 0, time.Now()
	_ = conn.SetReadDeadline(start.Add(streamTimeout))
	for time.Since(start) < duration {
		size, err := conn.Read(chunk)
		if err != nil {
			return 0, fmt.Errorf("receive the stream: %w", err)
		}
		total += size
	}
	return 8 * float64(total) / float64(time.Since(start).Nanoseconds()), nil
}
