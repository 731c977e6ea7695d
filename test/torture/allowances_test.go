package torture

import (
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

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
	case o.Do != del && o.Do != check && m.diskReadOnly && out.says("read-only file system"):
		return true
	}
	lacksThirdParty := m.thirdPartyMissing && out.says("is not in CNI_PATH")
	switch o.Do {
	case add:
		return s.has(die, c) || c.network.foreign() && lacksThirdParty ||
			out.refused(cni.TryAgainLater) && out.says("cleatd did not answer") && o.Network == "multi" && s.count(agent) > 0 ||
			out.refused(cni.PortTaken) && m.portInTheWay(s, c) ||
			out.rangeFull() && m.diskReadOnly || // No dead container's lease can be freed.
			out.rangeFull() && slices.ContainsFunc(c.network.pools, func(p *pool) bool { return m.mayBeFull(s, p, c) }) ||
			out.refused(cni.IOFailure) && out.says("no space left on device") && m.diskFull
	case check:
		return !c.attached || c.shaped != nil || out.drifted() && (c.recordless() || c.corruptLease || c.lostLease || c.ruleless || c.deferred ||
			c.imported || c.network.routed() && m.flushed || m.mayHaveLostPort(s, c))
	case gc:
		return m.mayFailToImport(out) || o.Network == "multi" && out.says("while a record cannot be read") &&
			m.any(func(c *container) bool { return c.corruptRecord || c.imported && len(c.network.pools) > 1 })
	case cleatGC:
		// It tells of what another remover got to first.
		return out.says("look again") && (len(s) > 1 || m.agentRuns) || lacksThirdParty || m.mayFailToImport(out)
	case repair:
		return m.mayFailToImport(out) || out.says("remains") && !slices.ContainsFunc(strings.Split(out.err.Error(), "\n"), func(line string) bool {
			return strings.HasPrefix(line, "remains") && !m.mayRemainFaulty(s, line)
		})
	default:
		return false
	}
}

func (m *model) mayFailToImport(out outcome) bool {
	return m.diskFull && out.says("no space left on device") && m.any(func(c *container) bool { return c.imported })
}

// mayRemainFaulty takes a row of `cleat repair`, which may tell of an unfinished call, of
// a shape, of what it has no means to restore, or of a fault that came as it ran.
func (m *model) mayRemainFaulty(s step, row string) bool {
	return m.any(func(c *container) bool {
		return strings.Contains(row, containerID(c.added.Name)) &&
			(!c.attached || c.shaped != nil || s.has(reshape, c) || c.ruleless || s.count(flush, switchTo) > 0 ||
				(c.corruptLease || c.lostLease) && (!m.writable() || s.has(corrupt, c)))
	})
}

// portInTheWay looks for a living holder, other than one that is known to be an earlier sandbox of the same pod.
func (m *model) portInTheWay(s step, c *container) bool {
	return c.reborn && m.doubts(s, c.network.pools[0]) || m.any(func(other *container) bool {
		yields := c.samePod(other) && !c.again && !s.adding(other) && !other.imported
		holds := other.space != nil && !other.detached || other.imported && m.doubts(s, other.network.pools[0]) || m.mistaken(other)
		return other != c && !yields && holds && slices.ContainsFunc(c.added.Ports, other.claims)
	})
}

// doubts is inDoubt at any moment of a step.
func (m *model) doubts(s step, p *pool) bool {
	return m.inDoubt(p) || p.bridged && m.any(func(c *container) bool { return c.network.uses(p) && s.has(reshape, c) })
}

// mayBeFull counts only the living and those that nothing can prove dead: the others must make room.
func (m *model) mayBeFull(s step, p *pool, arriving *container) bool {
	holders, doubt := 0, m.doubts(s, p)
	for addr := range m.strays {
		if poolOf(addr) == p {
			holders++
		}
	}
	for _, c := range m.containers {
		if c.cleared || !c.network.uses(p) {
			continue
		}
		if c != arriving && (c.space != nil || c.imported && doubt) {
			holders++
		}
		if c.rolledBack && (c.space != nil || doubt) || c.reborn && doubt || m.mistaken(c) {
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
