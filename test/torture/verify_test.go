package torture

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var (
	// timeout is for what must happen.
	timeout = nettest.Scaled(20 * time.Second)
	// briefWait is for an answer that need not come.
	briefWait = nettest.Scaled(2 * time.Millisecond)
)

// verify holds the host to the model, after a step.
func (p *player) verify(s step) {
	p.verifyAddresses()
	if p.agent != nil && p.agent.Ended() {
		fail("the agent ended", "%s", p.agent.Log())
	}
	if p.any(func(c *container) bool { return c.ruleless && (c.lostRecord || c.byReference()) }) {
		p.flows++ // With neither rules nor files, nothing says which conntrack entries were that container's.
	}
	// The agent's turn is over when all answer. A link that Cleat did not raise may drop its first packets.
	if p.flushed && p.agentRuns || s.count(reshape) > 0 || s.hasMode(byReference) {
		p.flushed = p.flushed && !p.agentRuns
		for deadline, wait := time.Now().Add(timeout), 10*briefWait; time.Now().Before(deadline); wait = min(2*wait, timeout/20) {
			if catch(func() { p.verifyTraffic(wait) }) == nil {
				return
			}
			time.Sleep(wait / 2)
		}
	}
	p.verifyTraffic(timeout)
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

func addressesIn(spaces []*nettest.Container) (addresses []netip.Addr) {
	list := func() error {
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
	}
	for _, space := range spaces {
		space.Must(list)
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return addresses
}

// verifyAddresses goes by what is in the namespaces, those of unfinished calls included.
func (p *player) verifyAddresses() {
	leases, holders := p.leases(), map[netip.Addr]string{}
	maps.DeleteFunc(p.strays, func(addr netip.Addr, _ bool) bool { _, held := leases[addr]; return !held })
	for name, c := range p.containers {
		for addr, lease := range leases {
			if c.cleared && lease.Owner().ContainerID == containerID(name) && (!c.reaped || !p.strays[addr]) && !p.misleased(addr) {
				fail("a lease is left", "%s still has the lease on %s", name, addr)
			}
		}
		if c.space == nil {
			if c.cleared {
				delete(p.containers, name)
			}
			continue
		}
		has := addressesIn(c.spaces())
		if c.silent() {
			has = c.addresses // They are its own, wherever it keeps them.
		}
		for _, addr := range has {
			if other, taken := holders[addr]; taken {
				fail("an address is held twice", "%s and %s both have %s", other, name, addr)
			}
			holders[addr] = name
		}
		if (c.cleared || c.detached) && len(has) > 0 {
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
	leased := true
	for _, addr := range has {
		lease, held := leases[addr]
		if leased = leased && held && c.mayOwn(lease); !leased && !c.lostLease {
			fail("a lease is lost", "%s has %s, whose lease names %q", name, addr, lease.Owner().ContainerID)
		}
		// The kernel can tell of a macvlan, but not of a third party or of the networks that multus joined.
		if held && c.mayOwn(lease) && (!c.imported || c.network.name == lanPool.name && c.located && !c.recordless()) {
			delete(p.strays, addr)
		}
	}
	c.lostLease = !leased
}

// misleased reports whether an address is that of a living container, while a restored copy may lease it to another.
func (m *model) misleased(addr netip.Addr) bool {
	return m.any(func(c *container) bool { return c.space != nil && c.lostLease && slices.Contains(c.addresses, addr) })
}
