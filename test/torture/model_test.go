package torture

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// model is what the promises say of a host. It knows how each call ended, and never reads a record.
//
// A step changes it twice. widen allows all that the step's operations could do
// in any order, each outcome is judged against that, and narrow then takes in what they did.
type model struct {
	containers             map[string]*container
	diskFull, diskReadOnly bool
	agentRuns              bool
	thirdPartyMissing      bool
	// flushed says that rules may be missing, and that nothing has had its turn to restore them.
	flushed bool
	// strays are leases, on a hidden network or of the third party, that have lost their record. Nothing can prove them dead.
	strays map[netip.Addr]bool
	// copied has the containers that may have had files when the last copy was taken. It is nil if none was.
	copied map[string]container
}

func (m *model) any(test func(*container) bool) bool {
	for _, c := range m.containers {
		if test(c) {
			return true
		}
	}
	return false
}

func (m *model) writable() bool { return !m.diskFull && !m.diskReadOnly }

// inDoubt reports whether a port of the pool's bridge may hide which addresses are behind it.
func (m *model) inDoubt(p *pool) bool {
	return p.bridged && m.any(func(c *container) bool {
		return c.space != nil && !c.cleared && c.network.uses(p) && (c.shaped != nil || c.imported && !c.attached)
	})
}

// lingers reports whether a dead container may be past proving dead for now.
func (m *model) lingers(c *container) bool {
	return c.space == nil && !c.cleared && c.imported && slices.ContainsFunc(c.network.pools, m.inDoubt) || m.mistaken(c)
}

// mistaken reports whether a restored lease of the container is on an address that a living reference container has.
// Nothing on that one's link says which of the two it is.
func (m *model) mistaken(c *container) bool {
	return m.any(func(other *container) bool {
		return other != c && other.byReference() && other.space != nil &&
			slices.ContainsFunc(c.restored, func(addr netip.Addr) bool { return slices.Contains(other.addresses, addr) })
	})
}

func (m *model) widen(s step) {
	for _, o := range s {
		switch c := m.containers[o.Name]; {
		case o.Do == add:
			c.unsettle()
			c.reborn = c.reborn || c.imported && !c.again && (c.byReference() || c.lostRecord || m.inDoubt(c.network.pools[0]))
			c.added, c.cleared, c.detached, c.addresses, c.ports = o, false, false, nil, map[port]bool{}
			for _, p := range o.Ports {
				c.ports[p] = false
			}
		case o.Do == flush, o.Do == switchTo && o.Drops:
			m.flushed = true
			for _, c := range m.containers {
				// Nothing restores the rules of a container that has no record. And import finds no sign of a way through FORWARD that was never needed.
				c.ruleless = c.ruleless || o.Do == flush && (c.imported || c.byReference()) || o.Do == switchTo && c.imported && !c.byReference()
			}
		case o.Do == disk && o.How == readOnly:
			m.diskReadOnly = true
		case o.Do == disk && o.How != freed:
			m.diskFull = true
		case o.Do == files:
			m.widenFiles(o.How)
		case o.Do == thirdParty && o.How != hung:
			m.thirdPartyMissing = o.How == missing
		case o.Do == reboot:
			for _, c := range m.containers {
				c.unsettle()
				c.corruptRecord, c.corruptLease = c.corruptRecord || o.Corruption != "", c.corruptLease || o.Corruption != ""
			}
		case c == nil:
		case o.Do == del, o.Do == die, o.Do == gc:
			c.unsettle()
		case o.Do == corrupt:
			c.corruptRecord = c.corruptRecord || o.How != leases
			c.corruptLease = c.corruptLease || o.How == leases || o.How == everything
		}
	}
	for _, c := range m.containers {
		c.copied = c.copied && !s.endsCopy(c) && (m.writable() || !c.recordless())
		c.imported = c.imported || c.recordless() && !c.copied
		c.located = c.located && !c.recordless() && !s.corruptsHints()
		c.ruleless = c.ruleless || c.recordless() && !c.copied && m.flushed
		c.deferred = c.deferred || c.network.foreign() && m.thirdPartyMissing
		if c.forgotten = c.forgotten || s.corruptsHints(); c.forgotten && c.lostRecord && c.ports != nil {
			c.mayRegain(c.added.Ports)
		}
	}
}

func (m *model) widenFiles(how mode) {
	if how == saved {
		m.copied = map[string]container{}
		for name, c := range m.containers {
			if then := *c; !c.cleared {
				then.ports = maps.Clone(c.ports)
				m.copied[name] = then
			}
		}
		return
	}
	if how == restored {
		for name, then := range m.copied {
			m.bringBack(name, then)
		}
	}
	for _, c := range m.containers {
		if !c.cleared {
			c.lostRecord, c.lostLease = c.lostRecord || how != noLeases, c.lostLease || how != noLedger
		}
	}
}

// bringBack allows for the files that a container had when the copy was taken.
func (m *model) bringBack(name string, then container) {
	c := m.containers[name]
	if c == nil {
		c = &container{added: then.added, network: then.network, result: then.result, cleared: true}
		m.containers[name] = c
	}
	same := then.attached && slices.Equal(then.addresses, c.addresses)
	c.detached, c.restored = c.detached || c.cleared, slices.Concat(then.addresses, then.restored)
	c.rolledBack = c.rolledBack || then.rolledBack || then.reborn || !c.cleared && !same
	c.cleared, c.corruptRecord, c.corruptLease = false, c.corruptRecord || then.corruptRecord, c.corruptLease || then.corruptLease
	if c.ports == nil {
		c.ports = map[port]bool{}
	}
	c.mayRegain(slices.Collect(maps.Keys(then.ports)))
}

func (m *model) narrow(s step, outcomes []outcome) {
	disturbed, writable, keepsFiles := s.count(flush, switchTo) > 0, m.writable(), m.diskReadOnly
	for i, o := range s {
		if o.Do == add {
			m.narrowAdd(s, m.containers[o.Name], outcomes[i])
		}
	}
	for i, o := range s {
		c, out := m.containers[o.Name], outcomes[i]
		if writable && out.err == nil {
			m.narrowImport(s, o)
		}
		switch {
		case o.Do == add && o.How == byReference:
		case o.Do == add && (!out.rangeFull() || len(c.network.pools) > 1):
			m.takeOver(s, c, out)
			m.flushed = m.flushed && (disturbed || out.err != nil || !c.network.routed())
		case o.Do == del && c != nil && out.err == nil && !c.cleared && (keepsFiles || c.network.foreign() && m.thirdPartyMissing):
			c.detached = true
		case o.Do == del && c != nil && out.err == nil && (c.reborn || c.rolledBack):
			c.detached, c.imported = true, true // DEL goes by the record, and leaves the earlier life to the reaper.
		case o.Do == del && c != nil && out.err == nil:
			c.clear()
		case o.Do == repair && (out.err == nil || keepsFiles):
			m.flushed = m.flushed && disturbed
		case (o.Do == gc || o.Do == cleatGC) && out.err == nil && len(s) == 1 && !m.agentRuns && !keepsFiles:
			// A reaper passes over what another call has locked, so only one that is alone must finish.
			m.narrowGC(o)
		case o.Do == disk && o.How == freed:
			m.diskFull, m.diskReadOnly = false, false
		case o.Do == reboot:
			m.diskFull, m.diskReadOnly, m.flushed = false, false, false
		case o.Do == agent:
			m.agentRuns = o.How != stop
		}
	}
}

// narrowImport gives their records back to the living, after an operation that has succeeded and must have noticed.
func (m *model) narrowImport(s step, o op) {
	looksAtAll := (o.Do == cleatGC || o.Do == repair) && len(s) == 1
	for _, c := range m.containers {
		if c.attached && !c.byReference() {
			noticed := looksAtAll || c.lostRecord && o.Do == add && o.How != byReference
			c.corruptRecord, c.lostRecord = c.corruptRecord && !looksAtAll, c.lostRecord && !noticed
			c.located = c.located || noticed && !s.corruptsHints()
			// A lease names its container's ID, which only a record knows.
			c.lostLease = c.lostLease && (!looksAtAll || o.Do != repair || c.imported)
		}
	}
}

func (m *model) narrowGC(o op) {
	var gone []*container
	for name, c := range m.containers {
		switch {
		case c.network.foreign() && m.thirdPartyMissing:
		case o.Do == gc && c.network.name == o.Network && !c.imported && (c.space == nil || name == o.Name),
			o.Do == cleatGC && c.space == nil && !m.lingers(c) && (!c.imported || m.writable()):
			gone = append(gone, c)
		}
	}
	for _, c := range gone {
		c.reap()
	}
}

func (m *model) narrowAdd(s step, c *container, out outcome) {
	switch {
	case out.err == nil:
		c.attached, c.result = true, out.result
		c.damage = damage{imported: c.byReference(), copied: !c.byReference() && !s.corruptsHints(), forgotten: s.corruptsHints()}
		for p := range c.ports {
			c.ports[p] = true
		}
	case nettest.Killed(out.err), c.again, c.imported:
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
