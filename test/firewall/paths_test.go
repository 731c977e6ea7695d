package firewall

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestEveryPathToAPort(t *testing.T) {
	inEachCase(t, shapes, func(t *testing.T, h *host, n network) {
		server, neighbour := h.start("server", n, tcp(8080), udp(8080)), h.start("neighbour", n)
		stranger := h.start("stranger", network{number: 1, native: n.native, link: keys{"ipMasq": false}})
		for _, on := range bridgeNetfilter {
			h.bridgeNetfilter(on)
			for _, f := range dualStack {
				wantSource(t, h.Outside.Reaches("server", f.host, 8080), f.outside)
				for _, address := range []string{f.host, n.gateway(f)} {
					server.Reaches("server", address, 8080)
					neighbour.Reaches("server", address, 8080)
					stranger.Reaches("server", address, 8080)
					h.Reaches("server", address, 8080)
					reachesByUDP(t, server.Namespace, "server", address, 8080)
				}
			}
			h.Reaches("server", "127.0.0.1", 8080)
			reachesByUDP(t, h.Namespace, "server", "127.0.0.1", 8080)
			if _, err := h.Fetch("tcp", "::1", 8080, 10*time.Second); !errors.Is(err, unix.ECONNREFUSED) {
				t.Errorf("::1 gave %v, want a refusal", err)
			}
		}
	})
}

func TestHostIP(t *testing.T) {
	inEachCase(t, shapes, func(_ *testing.T, h *host, n network) {
		for _, port := range []int{1, 2, 3, 4} {
			h.Serve("host", port)
		}
		h.start("first", n, tcp(1).on(v4.host), tcp(1).on(v6.host), tcp(2).on("0.0.0.0"), tcp(4).on("127.0.0.1"))
		h.start("second", n, tcp(1).on(v4.spare), tcp(1).on(v6.spare), tcp(3).on("::"))
		for _, f := range dualStack {
			addAddress(h.Namespace, "uplink", f.spare)
		}
		// The servers behind ports 1 to 4.
		for address, servers := range map[string][]string{
			v4.host:     {"first", "first", "host", "host"},
			v4.spare:    {"second", "first", "host", "host"},
			"127.0.0.1": {"host", "first", "host", "first"},
			v6.host:     {"first", "host", "second", "host"},
			v6.spare:    {"second", "host", "second", "host"},
		} {
			for i, server := range servers {
				h.Reaches(server, address, i+1)
				if address != "127.0.0.1" {
					h.Outside.Reaches(server, address, i+1)
				}
			}
		}
	})
}

func TestHostIPBeatsTheSamePodsWildcard(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, h *host) {
		p := h.newPod("wild", network{native: true})
		p.Serve("bound", 81)
		p.Call.Runtime = encode(keys{"portMappings": []any{tcp(8080), keys{"hostPort": 8080, "containerPort": 81, "hostIP": v4.host}}})
		p.add()
		h.Outside.Reaches("bound", v4.host, 8080)
		h.Reaches("wild", "127.0.0.1", 8080)
		p.Reaches("bound", v4.host, 8080)
	})
}
