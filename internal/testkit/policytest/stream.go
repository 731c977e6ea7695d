package policytest

import (
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Count receives the datagrams for a port, and returns a function that tells how many have arrived.
// None is answered, so every one is the first packet of a new connection. The end needs no link yet.
func (e End) Count(port uint16) (arrived func() int) {
	e.Sh(`nft 'add table inet port%[1]d; add chain inet port%[1]d in { type filter hook prerouting priority 0; }; add rule inet port%[1]d in udp dport %[1]d counter drop'`, port)
	return func() int {
		count, err := strconv.Atoi(e.Sh(`nft list table inet port%d | sed -n 's/.*packets \([0-9]*\).*/\1/p'`, port))
		if err != nil {
			panic(err)
		}
		return count
	}
}

// Stream sends a datagram to each port of each address, pauses, and does so again, for a minute at most.
// The first round has been sent when it returns. stop ends it, and tells how many went to each port.
func (e End) Stream(to []netip.Addr, pause time.Duration, ports ...uint16) (stop func() int) {
	var socket *net.UDPConn
	e.Must(func() (err error) { socket, err = net.ListenUDP("udp", nil); return err })
	sent := 0
	round := func() {
		for _, addr := range to {
			for _, port := range ports {
				_, _ = socket.WriteToUDPAddrPort([]byte("."), netip.AddrPortFrom(addr, port))
			}
			sent++
		}
	}
	round()
	var ending atomic.Bool
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		defer socket.Close()
		for deadline := time.Now().Add(nettest.Scaled(time.Minute)); !ending.Load() && time.Now().Before(deadline); round() {
			time.Sleep(pause)
		}
	}()
	return func() int {
		ending.Store(true)
		<-ended
		return sent
	}
}
