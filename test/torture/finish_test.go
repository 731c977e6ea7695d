package torture

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"
)

// primedSnapshot first has every network make what its containers share, such as its bridge.
func (p *player) primedSnapshot() []string {
	p.prime()
	return p.Snapshot()
}

func (p *player) prime() {
	for _, name := range []string{"chain", "native", "ptp", "lan"} {
		p.run(step{{Do: add, Name: "first", Network: name}}, nil)
		p.run(step{{Do: del, Name: "first", Network: name}}, nil)
	}
}

// finish deletes the living, leaves the dead to Cleat, and expects the host of the first snapshot.
func (p *player) finish() {
	p.run(step{{Do: disk, How: freed}}, nil)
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
		if p.strays[addr] {
			_ = p.cleat("gc --force", cmp.Or(lease.Owner().ContainerID, addr.String())) // The snapshot is the judge.
		}
	}
	p.switchTo(nft, false)
	// This chain is the administrator's, so it stays. Only one that is empty and unused can be deleted.
	p.Sh(`for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do $tool -w -X CNI-ADMIN 2>/dev/null || true; done`)
	// Before any ADD can tidy up. What is missing may be a bridge that went with a reboot.
	p.expectNoChange("+")
	p.prime()
	p.expectNoChange("")
}

// awaitReaper waits until the agent has freed the leases of the dead.
func (p *player) awaitReaper() {
	for _, c := range p.containers {
		if !c.tornRecord {
			c.reap()
		}
	}
	for deadline := time.Now().Add(patience); catch(p.verifyAddresses) != nil && time.Now().Before(deadline); {
		time.Sleep(10 * glance)
	}
	p.verifyAddresses()
}

// expectNoChange fails on the changes that begin with sign. An agent gets the time to finish its round.
func (p *player) expectNoChange(sign string) {
	for deadline := time.Now().Add(patience / 4); ; time.Sleep(50 * glance) {
		changes := slices.DeleteFunc(p.Changes(p.first), func(change string) bool {
			// These are notes of what a network shares, such as its gateway's address.
			return !strings.HasPrefix(change, sign) || strings.HasPrefix(change, "+ "+stateDir+"/cleat/shared/")
		})
		if len(changes) == 0 {
			return
		} else if !p.agentRuns || time.Now().After(deadline) {
			fail("the host has changed", "\n%s", strings.Join(changes, "\n"))
		}
	}
}
