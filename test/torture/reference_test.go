package torture

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The reference plugins neither make room nor look for a port's holder, and trust the leases. A history
// gives them only what is free, since what they would do to the others is no fault of Cleat's.

func (p *player) suitsReference(o op) bool {
	pool := networks[o.Network].pools[0]
	if p.containers[o.Name] != nil || !p.writable() || p.any(func(c *container) bool { return c.lostLease && c.network.uses(pool) }) {
		return false
	}
	held := map[bool]int{}
	for addr := range p.leases() {
		if poolOf(addr) == pool {
			held[addr.Is4()]++
		}
	}
	return max(held[true], held[false]) < pool.size
}

// wouldHide reports whether a shape would leave only its lease and its rules to say which addresses a container has.
// A history never takes both away, since nothing on the host would then know of the addresses.
func (c *container) wouldHide(shape nettest.Shape) bool {
	return c.byReference() && c.network.pools[0].bridged && (shape.Silent() || shape == nettest.OneToGuest || shape == nettest.AllToGuest)
}

func (c *container) hides() bool { return c.shaped != nil && c.wouldHide(c.shaped.Shape) }

func (m *model) freePorts(ports []port) []port {
	return slices.DeleteFunc(slices.Clone(ports), func(p port) bool {
		return m.any(func(c *container) bool { return c.claims(p) })
	})
}

// addByReference is a step by itself, so no other call sees what it sets on the host meanwhile.
func (m *machine) addByReference(c *nettest.Container, n *network, call nettest.Call) (out outcome) {
	const acceptDAD = "/proc/sys/net/ipv6/conf/default/accept_dad"
	theirs := *m.Host
	theirs.BinDir, theirs.Env, m.ranReference = nettest.Reference, nil, true
	c.SkipDAD()
	m.SkipDAD()
	out.result, out.err = theirs.Chain("ADD", n.referenceConfig(), call)
	// They do not tell the host that an address has changed hands.
	m.Sh("echo 1 >%s; ip neigh flush to %s; ip neigh flush to %s", acceptDAD, n.pools[0].subnets[0], n.pools[0].subnets[1])
	m.ageLeases()
	return out
}

var referenceContainersRule = regexp.MustCompile(`(?m)^.*(CNI-DN-|CNI-[0-9a-f]{24}|-A CNI-FORWARD -[sd] ).*$`)

// removeReferenceChains removes what the reference plugins share among containers, once no container has a rule there.
func (m *machine) removeReferenceChains() {
	if left := referenceContainersRule.FindAllString(m.Sh("iptables-nft-save; ip6tables-nft-save"), -1); left != nil {
		fail("the reference plugins' rules are left", "\n%s", strings.Join(left, "\n"))
	}
	m.Sh(`nft 'add table ip nat; delete table ip nat; add table ip6 nat; delete table ip6 nat'
		for tool in iptables-nft ip6tables-nft; do
			$tool -w -D FORWARD -m comment --comment "CNI firewall plugin rules" -j CNI-FORWARD 2>/dev/null || true
			printf '*filter\n:CNI-FORWARD - [0:0]\n-X CNI-FORWARD\nCOMMIT\n' | $tool-restore -w -n
		done`)
}
