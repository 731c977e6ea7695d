package main

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	openPort = iota + 80
	droppedPort
	rejectedPort
)

func local(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port)
}

// newHost has a firewall that, like a policy, lets by only what conntrack takes for valid.
func newHost(t *testing.T) *nettest.Host {
	h := nettest.NewHost(t, t.TempDir())
	// The kernel's SCTP ignores "port unreachable".
	h.Sh(`ip link set lo up; nft 'table ip test { chain input { type filter hook input priority 0; ct state invalid drop;
		ct state new th dport %d drop; ct state new th dport %d reject with icmp prot-unreachable; }; }'`, droppedPort, rejectedPort)
	return h
}

// start runs a server until the process ends.
func start(h *nettest.Host, server func() error) {
	go func() { _ = h.Do(server) }()
}

func TestOnlyADropTimesOut(t *testing.T) {
	const timeout = 50 * time.Millisecond
	for _, protocol := range []string{"tcp", "udp", "sctp"} {
		t.Run(protocol, func(t *testing.T) {
			h := newHost(t)
			try := func(port uint16, timeout time.Duration) error {
				return h.Do(func() error { return connect(protocol, local(port), timeout) })
			}
			for _, port := range []uint16{openPort, droppedPort, rejectedPort} {
				start(h, func() error { return serve(protocol, local(port), "server") })
			}
			nettest.Eventually(t, "the server to answer", func() bool { return try(openPort, timeout) == nil })
			began := time.Now()
			if err := try(droppedPort, timeout); !errors.Is(err, errTimeout) || time.Since(began) < timeout {
				t.Errorf("got %v after %v, want TIMEOUT after at least %v", err, time.Since(began), timeout)
			}
			if err := try(rejectedPort, 15*time.Second); !errors.Is(err, errRefused) {
				t.Errorf("got %v, want REFUSED", err)
			}
		})
	}
}
