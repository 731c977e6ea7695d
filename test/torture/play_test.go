package torture

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// player runs histories on a host, and holds it to the model.
type player struct {
	*machine
	model
	scope scope
	first []string
	tally *tally
}

func newPlayer(counts *tally) *player { return &player{tally: counts} }

func (p *player) close() { p.scope.Close() }

// play runs a history, and leaves the host clean for another unless it fails.
func (p *player) play(h history) *failure {
	at := 0
	f := catch(func() {
		p.model = model{containers: map[string]*container{}, strays: map[netip.Addr]bool{}, agentRuns: p.agentRuns}
		if p.machine == nil {
			p.machine = newMachine(&p.scope)
			p.first = p.primedSnapshot()
		}
		for at = 1; at <= len(h); at++ {
			p.run(h[at-1], p.tally)
		}
		p.finish()
	})
	if f != nil {
		f.step = at
		if p.machine != nil {
			events, _ := p.Try(p.BinDir + "/cleat events | tail -n 100")
			f.detail += "\n" + events
		}
	}
	return f
}

// run carries out a step, and verifies the host. counts may be nil.
func (p *player) run(s step, counts *tally) {
	if s = slices.DeleteFunc(slices.Clone(s), p.pointless); len(s) == 0 {
		return
	}
	reapable := p.mayReapThirdParty(s)
	for i, o := range s {
		if o.How == byReference {
			s[i].Ports = p.freePorts(o.Ports)
		}
		if o.Do == add {
			p.prepare(o)
		}
	}
	p.widen(s)
	actions := make([]func() outcome, len(s))
	for i, o := range s {
		actions[i] = p.action(o)
	}
	outcomes, failures := make([]outcome, len(s)), make([]*failure, len(s))
	act := func(i int) { failures[i] = catch(func() { outcomes[i] = actions[i]() }) }
	if s.hasMode(hung) {
		p.besideHungThirdParty(s, reapable, act)
	} else {
		var group sync.WaitGroup
		for i := range s {
			group.Go(func() { act(i) })
		}
		group.Wait()
	}
	if f := cmp.Or(failures...); f != nil {
		panic(f)
	}
	for i, o := range s {
		if out := outcomes[i]; !p.allows(s, o, out) {
			fail(fmt.Sprint(o.Do, " ended wrongly"), "%s gave: %v", step{o}, out.err)
		}
		counts.add(p.describe(o), outcomes[i].describe(), len(s) > 1)
	}
	p.narrow(s, outcomes)
	for _, o := range s {
		if c := p.containers[o.Name]; o.Do == reboot {
			for _, c := range p.containers {
				c.space, c.shaped = nil, nil
			}
		} else if c != nil && (o.Do == die || o.Do == del && !o.Stays || c.shaped != nil && !c.attached) {
			// A guest would keep its addresses after DEL, so a container with a shape never stays.
			p.end(c.spaces())
			c.unsettle()
			c.space, c.shaped = nil, nil
		}
	}
	p.verify(s)
}

// pointless reports whether an operation has nothing to act on, as happens in a part of a history, or is one that histories leave out.
func (p *player) pointless(o op) bool {
	c := p.containers[o.Name]
	switch o.Do {
	case add:
		switch {
		case o.How == byReference:
			return !p.suitsReference(o)
		case o.Network == thirdPool.name:
			return c != nil && !c.cleared || p.leasedTo(o.Name) // The third party refuses a second ADD.
		}
		return c != nil && (c.shaped != nil || c.byReference() && c.space != nil && !c.cleared)
	case check:
		return c == nil || c.space == nil || c.result.Raw == nil
	case corrupt:
		return p.diskReadOnly || o.How != hints && (c == nil || c.cleared)
	case reshape:
		return c == nil || !c.attached || len(c.network.pools) > 1 || !c.network.routed() ||
			o.Shape == nettest.Plain && !c.silent() || o.Shape != nettest.Plain && c.shaped != nil || c.wouldHide(o.Shape) && c.lostLease
	case files:
		return !p.writable() || o.How == restored && p.copied == nil ||
			o.How != saved && o.How != noLedger && p.any(func(c *container) bool { return c.hides() && c.ruleless })
	case flush:
		return p.any(func(c *container) bool { return c.hides() && c.lostLease })
	case disk:
		return p.diskReadOnly && o.How != freed
	case agent:
		return p.diskReadOnly
	default:
		return false
	}
}

func (p *player) leasedTo(name string) bool {
	for _, lease := range p.leases() {
		if lease.Owner().ContainerID == containerID(name) {
			return true
		}
	}
	return false
}

// prepare gives an ADD its namespace.
func (p *player) prepare(o op) {
	c := p.containers[o.Name]
	if c == nil {
		c = &container{network: networks[o.Network], cleared: true}
		p.containers[o.Name] = c
	}
	if c.again = c.space != nil && !c.cleared; c.space == nil {
		c.space = p.NewContainer(o.Name)
		c.space.Serve(o.Name, 80)
	}
}

// describe names an operation's kind for the summary.
func (p *player) describe(o op) string {
	switch c := p.containers[o.Name]; {
	case o.How == byReference:
		return "ADD, reference"
	case o.Do == reshape:
		return fmt.Sprint("shape ", o.Shape)
	case o.Do == add && c.again:
		return "ADD again"
	case o.Do == del && (c == nil || c.cleared):
		return "DEL, repeated"
	case o.Do == del && c.space == nil:
		return "DEL, late"
	case o.Do == reboot && o.Corruption != "":
		return "power cut"
	case o.Do == add, o.Do == del:
		return fmt.Sprint(o.Do, " ", o.Network)
	}
	return strings.TrimSpace(fmt.Sprint(o.Do, " ", o.How))
}
