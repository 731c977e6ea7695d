package torture

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/nettest"
)

// failure is a broken promise. Shrinking keeps to failures of one kind.
type failure struct {
	kind, detail string
	// step counts from 1, and is past the last for a failure at the end.
	step int
}

func (f *failure) Error() string { return f.kind + ": " + f.detail }

func fail(kind, format string, args ...any) {
	panic(&failure{kind: kind, detail: fmt.Sprintf(format, args...)})
}

// catch returns what fn passed to fail.
func catch(fn func()) (f *failure) {
	defer func() {
		if caught := recover(); caught != nil {
			if f, _ = caught.(*failure); f == nil {
				panic(caught)
			}
		}
	}()
	fn()
	return nil
}

// scope is the nettest.TB of one host, whose failure must not end the test before it is shrunk.
type scope struct{ nettest.Program }

func (*scope) Fatalf(format string, args ...any) { fail("the host", format, args...) }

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
			events, _ := p.Try(p.BinDir + "/cleat events | tail -n 40")
			f.detail += "\n" + events
		}
	}
	return f
}

// run carries out a step, and verifies the host. counts may be nil.
func (p *player) run(s step, counts *tally) {
	s = slices.DeleteFunc(slices.Clone(s), p.pointless)
	for _, o := range s {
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
	var group sync.WaitGroup
	for i := range s {
		group.Go(func() { failures[i] = catch(func() { outcomes[i] = actions[i]() }) })
	}
	group.Wait()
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
				c.space = nil
			}
		} else if c != nil && c.space != nil && (o.Do == die || o.Do == del && !o.Stays) {
			p.end(c.space)
			c.unsettle()
			c.space = nil
		}
	}
	p.verify()
}

// pointless reports whether an operation has nothing to act on, as happens in a part of a history.
func (p *player) pointless(o op) bool {
	c := p.containers[o.Name]
	switch o.Do {
	case check:
		return c == nil || c.space == nil || c.result.Raw == nil
	case tear:
		return o.How != hints && (c == nil || c.cleared)
	default:
		return false
	}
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

// action reads from the model all that an operation needs, and returns what runs beside the others.
func (p *player) action(o op) func() outcome {
	c := p.containers[o.Name]
	plain := func(fn func()) func() outcome { return func() outcome { fn(); return outcome{} } }
	switch o.Do {
	case add, del, check, gc:
		call := p.callFor(o, c)
		call.Kill = o.Kill
		return func() (out outcome) {
			out.result, out.err = p.Chain(string(o.Do), networks[o.Network].config, call)
			return out
		}
	case cleatGC:
		return func() outcome { return outcome{err: p.cleat("gc", "--conf-dir", confDir, "--bin-dir", p.BinDir)} }
	case repair:
		return func() outcome { return outcome{err: p.cleat("repair")} }
	case die:
		return plain(func() {
			if c != nil && c.space != nil {
				p.letGo(c.space)
			}
		})
	case reboot:
		if o.Tear != "" {
			p.noteStrays(func(ipam.Lease) bool { return true })
		}
		return plain(func() { p.reboot(o.Tear) })
	case tear:
		paths := p.filesToTear(o, c)
		return plain(func() { p.Tear(o.Tear, paths...); p.ageLeases() })
	case disk:
		return plain(func() { p.fillDisk(o.How, o.Room) })
	case flush:
		return plain(func() { p.flush(o.How) })
	case switchTo:
		return plain(func() { p.switchTo(o.How, o.Drops) })
	case agent:
		return plain(func() { p.setAgent(o.How) })
	}
	fail("the history", "unknown operation %q", o.Do)
	return nil
}

func (p *player) callFor(o op, c *container) nettest.Call {
	switch {
	case o.Do == gc && o.How == listed:
		var valid []string
		for name, c := range p.containers {
			if c.network.name == o.Network && c.space != nil && !c.cleared && name != o.Name {
				valid = append(valid, fmt.Sprintf(`{"containerID": %q, "ifname": "eth0"}`, containerID(name)))
			}
		}
		return nettest.Call{Extra: `{"cni.dev/valid-attachments": [` + strings.Join(valid, ",") + `]}`}
	case o.Do == gc:
		return nettest.Call{}
	case o.Do == add:
		return o.call()
	case c == nil || o.How == bare:
		return nettest.Call{ID: containerID(o.Name), IfName: "eth0"}
	}
	call := c.added.call()
	call.Prev = c.result.Raw
	return call
}

func (p *player) filesToTear(o op, c *container) (paths []string) {
	if o.How == hints {
		return []string{"/run/cleat", stateDir + "/networks/*/last_reserved_ip.*", stateDir + "/cleat/events.log"}
	}
	if o.How != leases {
		if paths = c.network.recordPaths(o.Name); o.How == record {
			paths = paths[:1]
		}
		p.noteStrays(func(lease ipam.Lease) bool { return c.mayOwn(lease) })
	}
	if o.How == leases || o.How == everything {
		// The dead's may be another's by the time that they are torn.
		for _, addr := range c.addresses {
			if c.attached {
				paths = append(paths, poolOf(addr).dir()+"/"+addr.String())
			}
		}
	}
	return paths
}

func (c *container) mayOwn(lease ipam.Lease) bool {
	return lease.Owner().ContainerID == containerID(c.added.Name) || c.tornLease && lease.Owner().IfName == ""
}

func (p *player) noteStrays(losesRecord func(ipam.Lease) bool) {
	for addr, lease := range p.leases() {
		if poolOf(addr).hidden && losesRecord(lease) {
			p.strays[addr] = true
		}
	}
}

// describe names an operation's kind for the summary.
func (p *player) describe(o op) string {
	switch c := p.containers[o.Name]; {
	case o.Do == add && c.again:
		return "ADD again"
	case o.Do == del && (c == nil || c.cleared):
		return "DEL, repeated"
	case o.Do == del && c.space == nil:
		return "DEL, late"
	case o.Do == reboot && o.Tear != "":
		return "power cut"
	case o.Do == add, o.Do == del:
		return fmt.Sprint(o.Do, " ", o.Network)
	}
	return strings.TrimSpace(fmt.Sprint(o.Do, " ", o.How))
}

func (o outcome) describe() string {
	switch {
	case o.err == nil:
		return "done"
	case o.drifted():
		return "drift"
	case nettest.Killed(o.err):
		return "killed"
	case o.refused(cni.PortTaken):
		return "port taken"
	case o.rangeFull():
		return "range full"
	case o.says("no space left"):
		return "disk full"
	case errors.As(o.err, new(*nettest.Error)):
		return "refused"
	}
	return "failed"
}
