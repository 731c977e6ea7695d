package torture

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/nettest"
)

var (
	// patience is for what must happen.
	patience = nettest.Scaled(20 * time.Second)
	// glance is for an answer that need not come.
	glance = nettest.Scaled(2 * time.Millisecond)
)

// verify holds the host to the model, between two steps.
func (p *player) verify() {
	p.verifyAddresses()
	if p.agent != nil && p.agent.Ended() {
		fail("the agent ended", "%s", p.agent.Log())
	}
	if p.flushed && p.agentRuns {
		// It is the agent's turn, which is over when all answer.
		p.flushed = false
		for deadline, wait := time.Now().Add(patience), 10*glance; time.Now().Before(deadline); wait = min(2*wait, patience/20) {
			if catch(func() { p.verifyTraffic(wait) }) == nil {
				return
			}
			time.Sleep(wait / 2)
		}
	}
	p.verifyTraffic(patience)
}

func poolOf(addr netip.Addr) *pool {
	for _, p := range pools {
		if slices.ContainsFunc(p.subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) }) {
			return p
		}
	}
	fail("a foreign address", "%s is in no network's subnet", addr)
	return nil
}

func (m *machine) leases() map[netip.Addr]ipam.Lease {
	all := map[netip.Addr]ipam.Lease{}
	m.Must(func() error {
		for _, p := range pools {
			found, err := ipam.List(p.dir())
			if err != nil {
				return err
			}
			for _, lease := range found {
				all[lease.Addr] = lease
			}
		}
		return nil
	})
	return all
}

func addressesIn(c *nettest.Container) (addresses []netip.Addr) {
	c.Must(func() error {
		found, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
		for errors.Is(err, netlink.ErrDumpInterrupted) {
			found, err = netlink.AddrList(nil, netlink.FAMILY_ALL)
		}
		for _, address := range found {
			if addr := kernel.Addr(address.IP); addr.IsGlobalUnicast() {
				addresses = append(addresses, addr)
			}
		}
		return err
	})
	slices.SortFunc(addresses, netip.Addr.Compare)
	return addresses
}

// verifyAddresses goes by what is in the namespaces, those of unfinished calls included.
func (p *player) verifyAddresses() {
	leases, holders := p.leases(), map[netip.Addr]string{}
	maps.DeleteFunc(p.strays, func(addr netip.Addr, _ bool) bool { _, held := leases[addr]; return !held })
	for name, c := range p.containers {
		for addr, lease := range leases {
			if c.cleared && lease.Owner().ContainerID == containerID(name) && (!c.reaped || !p.strays[addr]) {
				fail("a lease is left", "%s still has the lease on %s", name, addr)
			}
		}
		if c.space == nil {
			if c.cleared {
				delete(p.containers, name)
			}
			continue
		}
		has := addressesIn(c.space)
		for _, addr := range has {
			if other, taken := holders[addr]; taken {
				fail("an address is held twice", "%s and %s both have %s", other, name, addr)
			}
			holders[addr] = name
		}
		if c.cleared && len(has) > 0 {
			fail("an interface is left", "%s still has %v", name, has)
		} else if c.attached {
			p.verifyAttached(c, has, leases)
		}
	}
}

func (p *player) verifyAttached(c *container, has []netip.Addr, leases map[netip.Addr]ipam.Lease) {
	name := c.added.Name
	if c.addresses == nil {
		subnets := 0
		for _, pool := range c.network.pools {
			subnets += len(pool.subnets)
		}
		for _, ip := range c.result.IPs {
			if !slices.Contains(has, ip.Address.Addr()) || len(has) != subnets {
				fail("a false result", "%s has %v after the result %s", name, has, c.result.Raw)
			}
		}
		c.addresses = has
	}
	if len(has) == 0 || !slices.Equal(has, c.addresses) {
		fail("an address is lost", "%s had %v, and has %v", name, c.addresses, has)
	}
	for _, addr := range has {
		if lease, held := leases[addr]; !held || !c.mayOwn(lease) {
			fail("a lease is lost", "%s has %s, whose lease names %q", name, addr, lease.Owner().ContainerID)
		}
		if !c.tornRecord {
			delete(p.strays, addr)
		}
	}
}

// probe is a question to a server, and who may answer it.
type probe struct {
	protocol string
	to       netip.AddrPort
	// from, if set, is the client's port.
	from int
	// standing says that it is the same every time, which makes the probes one UDP flow.
	standing bool
	// must is who has to answer. If nobody has to, may are those who can.
	must string
	may  []string
}

// unusedPort makes a probe a new flow. The kernel's own choice may repeat the port of a TCP probe that went
// unanswered in the last two minutes, and the new one would pass for its retry and follow its translation.
func (m *machine) unusedPort() int {
	const first, count = 10000, 22000 // Above the host ports, and below those that the kernel picks.
	m.probes++
	return first + m.probes%count
}

// verifyTraffic sends each probe once, so that one lost packet is a failure.
func (p *player) verifyTraffic(wait time.Duration) {
	probes := map[*nettest.Namespace][]probe{}
	ask := func(from *nettest.Namespace, q probe, addr string, port int) {
		q.to = netip.AddrPortFrom(netip.MustParseAddr(addr), uint16(port))
		if q.protocol == "tcp" {
			q.from = p.unusedPort()
		} else if q.standing {
			q.from = port
		}
		probes[from] = append(probes[from], q)
	}
	host, outside := p.Namespace, p.outside.Namespace
	ruled := func(c *container) bool { return c.attached && c.network.routed() && !c.ruleless && !p.flushed }
	for name, c := range p.containers {
		for _, addr := range c.addresses {
			if q := (probe{protocol: "udp", must: name}); c.attached && poolOf(addr).hidden {
				ask(outside, q, addr.String(), 80)
			} else if c.attached {
				ask(host, q, addr.String(), 80)
			}
		}
		if ruled(c) {
			// The machine outside answers only what was masqueraded.
			ask(c.space.Namespace, probe{protocol: "udp", must: "outside"}, nettest.OutsideV4, 80)
			ask(c.space.Namespace, probe{protocol: "udp", must: "outside"}, nettest.OutsideV6, 80)
		}
	}
	for _, hostPort := range allPorts {
		protocol, number := hostPort.split()
		q := probe{protocol: protocol}
		for name, c := range p.containers {
			switch must := c.ports[hostPort] && ruled(c); {
			case must && q.must != "":
				fail("a port is held twice", "both %s and %s were given %s", q.must, name, hostPort)
			case must:
				q.must = name
			case c.mayHold(hostPort):
				q.may = append(q.may, name)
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
	if q.must == "" {
		wait = glance
	}
	name, err := q.send(time.Now().Add(wait))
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
