package torture

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/nettest"
)

// model is what the promises say of a host. It knows how each call ended, and never reads a record.
//
// A step changes it twice. widen allows all that the step's operations could do
// in any order, each outcome is judged against that, and narrow then takes in what they did.
type model struct {
	containers map[string]*container
	diskFull   bool
	agentRuns  bool
	// flushed says that rules may be missing, and that nothing has had its turn to restore them.
	flushed bool
	// strays are leases on a hidden network whose record was torn. Nothing can prove them dead.
	strays map[netip.Addr]bool
}

// container is one container ID, with its latest namespace.
type container struct {
	// added is its latest ADD.
	added   op
	network *network
	// space is nil once the namespace has ended.
	space *nettest.Container
	// attached says that ADD succeeded, and that nothing has been allowed to undo it since.
	attached bool
	// cleared says that nothing of it may be left.
	cleared bool
	// reaped says that it was cleared by no DEL, and so with nothing to go by but its record.
	reaped bool
	// again says that the namespace has had more than one ADD.
	again bool
	// ports are those that it may hold, and true for those that it must.
	ports  map[port]bool
	result nettest.Result
	// addresses are those that it had after ADD.
	addresses []netip.Addr

	tornRecord, tornLease bool
	// ruleless says that its rules went while its record was torn, so nothing can restore them.
	ruleless bool
}

// outcome is how an operation ended.
type outcome struct {
	result nettest.Result
	err    error
}

func (o outcome) refused(code cni.Code) bool {
	refusal, ok := errors.AsType[*nettest.Error](o.err)
	return ok && refusal.Code == int(code)
}

func (o outcome) rangeFull() bool {
	return o.refused(cni.TryAgainLater) && o.says("no IP addresses available")
}

// drifted reports a CHECK that has succeeded, and has repaired or logged something.
func (o outcome) drifted() bool { return errors.As(o.err, new(*nettest.Drift)) }

func (o outcome) says(words string) bool {
	return o.err != nil && strings.Contains(o.err.Error(), words)
}

func (c *container) unsettle() {
	c.attached = false
	for p := range c.ports {
		c.ports[p] = false
	}
}

func (c *container) clear() {
	c.cleared, c.reaped, c.ports = true, false, nil
	c.tornRecord, c.tornLease, c.ruleless = false, false, false
}

func (c *container) reap() {
	if !c.cleared {
		c.clear()
		c.reaped = true
	}
}

func (c *container) samePod(other *container) bool {
	return c != other && c.added.Pod != "" && c.added.Pod == other.added.Pod
}

func (c *container) mayHold(p port) bool { _, may := c.ports[p]; return may && c.space != nil }

// adding reports whether the step has an ADD of the container.
func (s step) adding(c *container) bool { return s.has(add, c) }

func (s step) has(v verb, c *container) bool {
	return slices.ContainsFunc(s, func(o op) bool { return o.Do == v && o.Name == c.added.Name })
}

func (m *model) widen(s step) {
	for _, o := range s {
		switch c := m.containers[o.Name]; {
		case o.Do == add:
			c.unsettle()
			c.added, c.cleared, c.addresses, c.ports = o, false, nil, map[port]bool{}
			for _, p := range o.Ports {
				c.ports[p] = false
			}
		case o.Do == flush, o.Do == switchTo && o.Drops:
			m.flushed = true
		case o.Do == disk && o.How != freed:
			m.diskFull = true
		case o.Do == reboot:
			for _, c := range m.containers {
				c.unsettle()
				c.tornRecord, c.tornLease = c.tornRecord || o.Tear != "", c.tornLease || o.Tear != ""
			}
		case c == nil:
		case o.Do == del, o.Do == die, o.Do == gc:
			c.unsettle()
		case o.Do == tear:
			c.tornRecord = c.tornRecord || o.How != leases
			c.tornLease = c.tornLease || o.How == leases || o.How == everything
		}
	}
	for _, c := range m.containers {
		c.ruleless = c.ruleless || c.tornRecord && m.flushed
	}
}

// allows reports whether an operation may end so. These are all the failures that anything may cause.
func (m *model) allows(s step, o op, out outcome) bool {
	c := m.containers[o.Name]
	switch {
	case o.Do == check && c.cleared:
		return out.err != nil && !out.drifted()
	case out.err == nil:
		return true
	case o.Kill != nil && (nettest.Killed(out.err) || out.says("signal: killed")):
		return true // The second is a plugin that tells of its child.
	}
	switch o.Do {
	case add:
		return s.has(die, c) ||
			out.refused(cni.TryAgainLater) && out.says("cleatd did not answer") && o.Network == "multi" && s.count(agent) > 0 ||
			out.refused(cni.PortTaken) && m.portInTheWay(s, c) ||
			out.rangeFull() && slices.ContainsFunc(c.network.pools, func(p *pool) bool { return m.mayBeFull(p, c) }) ||
			out.refused(cni.IOFailure) && out.says("no space left on device") && m.diskFull
	case check:
		return !c.attached || out.drifted() && (c.tornRecord || c.tornLease || c.network.routed() && m.flushed || m.mayHaveLostPort(s, c))
	case gc:
		return o.Network == "multi" && out.says("while a record cannot be read") && m.any(func(c *container) bool { return c.tornRecord })
	case cleatGC:
		// It tells of what another remover got to first.
		return out.says("look again") && (len(s) > 1 || m.agentRuns)
	case repair:
		return out.says("remains") && !slices.ContainsFunc(strings.Split(out.err.Error(), "\n"), func(line string) bool {
			return strings.HasPrefix(line, "remains") && !m.mayRemainFaulty(s, line)
		})
	default:
		return false
	}
}

// mayRemainFaulty takes a row of `cleat repair`, which may tell of an unfinished call, or of a fault that came as it ran.
func (m *model) mayRemainFaulty(s step, row string) bool {
	return m.any(func(c *container) bool {
		return strings.Contains(row, containerID(c.added.Name)) &&
			(!c.attached || s.count(flush, switchTo) > 0 || c.tornLease && (m.diskFull || s.has(tear, c)))
	})
}

func (m *model) any(test func(*container) bool) bool {
	for _, c := range m.containers {
		if test(c) {
			return true
		}
	}
	return false
}

// portInTheWay looks for a living holder, other than one that is known to be an earlier sandbox of the same pod.
func (m *model) portInTheWay(s step, c *container) bool {
	return m.any(func(other *container) bool {
		yields := c.samePod(other) && !c.again && !s.adding(other) && !other.tornRecord
		return other != c && !yields && slices.ContainsFunc(c.added.Ports, other.mayHold)
	})
}

// mayBeFull counts only the living and the strays: the dead must make room.
func (m *model) mayBeFull(p *pool, arriving *container) bool {
	holders := 0
	if p.hidden {
		holders = len(m.strays)
	}
	for _, c := range m.containers {
		if c != arriving && c.space != nil && !c.cleared && c.network.uses(p) {
			holders++
		}
	}
	return holders >= p.size
}

func (m *model) mayHaveLostPort(s step, c *container) bool {
	return slices.ContainsFunc(c.added.Ports, func(p port) bool {
		return !c.ports[p] || m.any(func(other *container) bool { return c.samePod(other) && s.adding(other) && other.mayHold(p) })
	})
}

func (m *model) narrow(s step, outcomes []outcome) {
	disturbed := s.count(flush, switchTo) > 0
	for i, o := range s {
		if o.Do == add {
			m.narrowAdd(m.containers[o.Name], outcomes[i])
		}
	}
	for i, o := range s {
		c, out := m.containers[o.Name], outcomes[i]
		switch {
		case o.Do == add && (!out.rangeFull() || len(c.network.pools) > 1):
			m.takeOver(s, c, out)
			m.flushed = m.flushed && (disturbed || out.err != nil || !c.network.routed())
		case o.Do == del && c != nil && out.err == nil:
			c.clear()
		case o.Do == repair && out.err == nil:
			m.flushed = m.flushed && disturbed
		case (o.Do == gc || o.Do == cleatGC) && out.err == nil && len(s) == 1 && !m.agentRuns:
			// A reaper passes over what another call has locked, so only one that is alone must finish.
			for name, c := range m.containers {
				if (c.space == nil || name == o.Name) && (o.Do == cleatGC || c.network.name == o.Network) && !c.tornRecord {
					c.reap()
				}
			}
		case o.Do == disk && o.How == freed:
			m.diskFull = false
		case o.Do == reboot:
			m.diskFull, m.flushed = false, false
		case o.Do == agent:
			m.agentRuns = o.How != stop
		}
	}
}

func (m *model) narrowAdd(c *container, out outcome) {
	switch {
	case out.err == nil:
		c.attached, c.result = true, out.result
		c.tornRecord, c.tornLease, c.ruleless = false, false, false
		for p := range c.ports {
			c.ports[p] = true
		}
	case nettest.Killed(out.err), c.again, c.tornRecord:
	case len(c.network.types) == 1 && (out.refused(cni.PortTaken) || out.rangeFull()):
		c.clear() // A plugin that fails undoes itself. Those before it in a chain wait for DEL.
	case out.refused(cni.PortTaken), out.rangeFull():
		c.ports = nil
	}
}

// takeOver moves ports from the pod's other sandboxes: for certain if ADD succeeded beside no ADD of theirs.
func (m *model) takeOver(s step, c *container, out outcome) {
	for _, other := range m.containers {
		for _, p := range c.added.Ports {
			switch {
			case !c.samePod(other) || !other.mayHold(p) || out.refused(cni.PortTaken):
			case out.err == nil && !s.adding(other):
				delete(other.ports, p)
			default:
				other.ports[p] = false
			}
		}
	}
}
