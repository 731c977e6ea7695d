package torture

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/host/shape"
)

// primedSnapshot first has every network make what its containers share, such as its bridge.
func (p *player) primedSnapshot() []string {
	p.prime()
	return p.Snapshot()
}

func (p *player) prime() {
	for _, v := range []verb{add, del} {
		var s step
		for _, name := range []string{"chain", "native", "ptp", "lan"} {
			s = append(s, op{Do: v, Name: "first-" + name, Network: name})
		}
		p.run(s, nil)
	}
}

// finish deletes the living, leaves the dead to Cleat, and expects the host of the first snapshot.
func (p *player) finish() {
	p.run(step{{Do: disk, How: freed}, {Do: thirdParty, How: back}}, nil)
	for _, name := range slices.Sorted(maps.Keys(p.containers)) {
		if c := p.containers[name]; c != nil && c.space != nil {
			p.run(step{{Do: del, Name: name, Network: c.network.name}}, nil)
		}
	}
	if p.agentRuns {
		p.awaitReaper()
	}
	p.run(step{{Do: cleatGC}}, nil)
	for addr, lease := range p.leases() {
		switch foreign := poolOf(addr).foreign; {
		case foreign && !p.strays[addr]:
			fail("a lease is left", "the third party was never told to free %s", addr)
		case foreign:
			p.Sh("rm %s/%s", thirdPool.dir(), addr)
		case p.strays[addr]:
			_ = p.cleat("gc --force", cmp.Or(lease.Owner().ContainerID, addr.String())) // The snapshot is the judge.
		}
	}
	p.switchTo(nft, false)
	if p.ranReference {
		p.removeReferenceChains()
	}
	if p.ranReference || p.lostLedger {
		p.lowerLocalnet()
	}
	// This chain is the administrator's, so it stays. Only one that is empty and unused can be deleted.
	p.Sh(`for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do $tool -w -X CNI-ADMIN 2>/dev/null || true; done`)
	// Before any ADD can tidy up. What is missing may be a bridge that went with a reboot.
	p.expectNoChange("+")
	p.prime()
	p.expectNoChange("")
	p.ranReference = false
}

// lowerLocalnet clears route_localnet on the bridges, with the filter that stays as long. The reference
// portmap leaves it raised, and only the ledger knows when Cleat has raised it.
func (p *player) lowerLocalnet() {
	for _, bridge := range []string{"br0", "br1"} {
		remove := "qdisc del dev " + bridge + " clsact"
		if slices.ContainsFunc(p.first, func(fact string) bool { return strings.HasPrefix(fact, "qdisc clsact ffff: dev "+bridge) }) {
			remove = "filter del dev " + bridge + " ingress"
		}
		// The bridge may have gone with a reboot.
		p.Sh("{ echo 0 >/proc/sys/net/ipv4/conf/%s/route_localnet && tc %s; } 2>/dev/null || true", bridge, remove)
		p.Must(shape.LocalnetFilter{Link: bridge}.RemoveWithoutLoss) // On the reference plugin's bridge it is in tcx, which tc does not see.
	}
}

// awaitReaper waits until the agent has freed the leases of the dead.
func (p *player) awaitReaper() {
	for _, c := range p.containers {
		if !c.imported && !c.deferred {
			c.reap()
		}
	}
	for deadline := time.Now().Add(timeout); catch(p.verifyAddresses) != nil && time.Now().Before(deadline); {
		time.Sleep(10 * briefWait)
	}
	p.verifyAddresses()
}

// expectNoChange fails on the changes that begin with sign. An agent gets the time to finish its round.
func (p *player) expectNoChange(sign string) {
	for deadline := time.Now().Add(timeout / 4); ; time.Sleep(50 * briefWait) {
		changes := slices.DeleteFunc(p.Changes(p.first), func(change string) bool {
			// After a reboot the reference plugin may have made the bridge, and Cleat adds no qdisc to another program's.
			if p.ranReference && strings.HasPrefix(change, "- qdisc clsact ffff: dev br0 ") {
				return true
			}
			// It may also have been the one to turn on forwarding, so that Cleat had no accept_ra to change and record.
			if p.ranReference && strings.HasPrefix(change, "- "+stateDir+"/cleat/shared/") && strings.HasSuffix(change, ".setting") {
				return true
			}
			// These are notes of what a network shares, such as its gateway's address.
			return !strings.HasPrefix(change, sign) || strings.Contains(change, stateDir+"/cleat/shared/") && (change[0] == '+' || p.lostLedger)
		})
		if len(changes) == 0 {
			return
		} else if !p.agentRuns || time.Now().After(deadline) {
			fail("the host has changed", "\n%s", strings.Join(changes, "\n"))
		}
	}
}
