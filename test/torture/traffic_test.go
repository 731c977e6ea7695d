package torture

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// probe is a question to a server, and who may answer it.
type probe struct {
	protocol string
	to       netip.AddrPort
	// from is the client's port.
	from int
	// standing says that it is the same every time, which makes the probes one UDP flow.
	standing bool
	// must is who has to answer. If nobody has to, may are those who can.
	must string
	may  []string
	// former are the living who have asked for the port and lost it.
	former []string
}

// unusedPort makes a probe a new flow. The kernel's own choice may repeat the port of a recent
// probe, and the new one would pass for its retry and follow its translation.
func (m *machine) unusedPort() int {
	const first, count = 10000, 22000 // Above the host ports, and below those that the kernel picks.
	m.probes++
	return first + m.probes%count
}

// verifyTraffic sends each new flow one packet, so that one lost packet is a failure.
func (p *player) verifyTraffic(wait time.Duration) {
	probes := map[*nettest.Namespace][]probe{}
	ask := func(from *nettest.Namespace, q probe, addr string, port int) {
		q.to = netip.AddrPortFrom(netip.MustParseAddr(addr), uint16(port))
		if q.from = p.unusedPort(); q.standing {
			q.from = 9000 + p.flows%1000
		}
		probes[from] = append(probes[from], q)
	}
	host, outside := p.Namespace, p.outside.Namespace
	ruled := func(c *container) bool { return c.attached && c.network.routed() && !c.ruleless && !p.flushed }
	// The reference firewall plugin opens no host port through a FORWARD that drops.
	answers := func(c *container) bool { return ruled(c) && !c.silent() && (!c.byReference() || !p.drops) }
	for name, c := range p.containers {
		if !c.attached || c.silent() {
			continue
		}
		for _, addr := range c.addresses {
			q := probe{protocol: "udp", must: name}
			if poolOf(addr).hidden {
				ask(outside, q, addr.String(), 80)
				continue
			}
			if ask(host, q, addr.String(), 80); answers(c) {
				// The machine outside answers only what was masqueraded.
				target := map[bool]string{true: nettest.OutsideV4, false: nettest.OutsideV6}[addr.Is4()]
				ask(c.user(addr).Namespace, probe{protocol: "udp", must: "outside"}, target, 80)
			}
		}
	}
	for _, hostPort := range allPorts {
		protocol, number := hostPort.split()
		q, holder := probe{protocol: protocol}, ""
		for name, c := range p.containers {
			if c.ports[hostPort] && ruled(c) {
				if holder != "" {
					fail("a port is held twice", "both %s and %s were given %s", holder, name, hostPort)
				}
				holder = name
			}
			switch {
			case holder == name && answers(c):
				q.must = name
			case c.mayHold(hostPort):
				q.may = append(q.may, name)
			case c.space != nil && !c.cleared && slices.Contains(c.added.Ports, hostPort):
				q.former = append(q.former, name)
			}
		}
		ask(outside, q, nettest.HostV4, number)
		ask(outside, q, nettest.HostV6, number)
		ask(host, q, "127.0.0.1", number)
		if q.standing = true; protocol == "udp" {
			ask(outside, q, nettest.HostV4, number)
		}
	}
	for from, list := range probes {
		var wrong *failure
		from.Must(func() error {
			wrong = catch(func() {
				for _, q := range list {
					q.verify(wait)
				}
			})
			return nil
		})
		if wrong != nil {
			panic(wrong)
		}
	}
}

func (q probe) verify(wait time.Duration) {
	deadline := time.Now().Add(wait)
	if q.must == "" {
		wait = briefWait
	} else if q.standing {
		wait = min(wait, 100*briefWait)
	}
	var name string
	var err error
	for ; ; time.Sleep(briefWait) {
		// A standing flow follows its port a moment after the call, which does not wait for conntrack. It may never reach a stranger.
		name, err = q.send(time.Now().Add(wait))
		lags := q.must != "" && err != nil || err == nil && slices.Contains(q.former, name)
		if !q.standing || !lags || time.Now().After(deadline) {
			break
		}
	}
	what := fmt.Sprintf("%s %s", q.protocol, q.to)
	if q.standing {
		what += " on a standing flow"
	}
	switch {
	case q.must != "" && err != nil:
		fail("no answer", "%s should lead to %s: %v", what, q.must, err)
	case q.must != "" && name != q.must, q.must == "" && err == nil && !slices.Contains(q.may, name):
		fail("a stranger answers", "%s leads to %s, and belongs to %q", what, name, append(q.may, q.must))
	}
}

// send runs in the client's namespace, and returns the name of the server that nettest.Serve made.
func (q probe) send(deadline time.Time) (name string, err error) {
	dialer := net.Dialer{Deadline: deadline, KeepAlive: -1, LocalAddr: &net.TCPAddr{Port: q.from}}
	if q.protocol == "udp" {
		dialer.LocalAddr = &net.UDPAddr{Port: q.from}
	}
	conn, err := dialer.Dial(q.protocol, q.to.String())
	if err != nil {
		return "", err
	}
	defer conn.Close()
	if stream, ok := conn.(*net.TCPConn); ok {
		// A connection that is still closing would keep the container's namespace alive.
		err = stream.SetLinger(0)
	} else {
		_, err = conn.Write([]byte("?"))
	}
	if err = errors.Join(err, conn.SetDeadline(deadline)); err != nil {
		return "", err
	}
	text := make([]byte, 64)
	size, err := conn.Read(text)
	name, _, _ = strings.Cut(string(text[:size]), " ")
	return name, err
}
