//go:build vm

package main

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestRawSCTPShakesHandsWithTheKernels(t *testing.T) {
	fd, _, err := open("sctp", local(openPort))
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	for name, ends := range map[string]struct{ server, client func() error }{
		"raw client": {
			func() error { return serve("sctp", local(openPort), "server") },
			func() error { return probeRawSCTP(local(openPort), time.Second) },
		},
		"raw server": {
			func() error { return serveRawSCTP(openPort) },
			func() error { return connect("sctp", local(openPort), time.Second) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			// The kernel would abort an association that is not its own. The raw client's last packet is the only ABORT that passes.
			h.Sh(`nft 'table ip test { chain output { type filter hook output priority raw;
				sctp chunk abort flags 1 drop; sctp sport %d sctp chunk abort exists drop; }; }'`, openPort)
			start(h, ends.server)
			nettest.Eventually(t, "a handshake", func() bool { return h.Do(ends.client) == nil })
		})
	}
}
