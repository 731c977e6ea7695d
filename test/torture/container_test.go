package torture

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// container is one container ID, with its latest namespace.
type container struct {
	// added is its latest ADD.
	added   op
	network *network
	// space is the namespace that ADD was given. It is nil once the container has ended.
	space *nettest.Container
	// shaped is set once it has taken a shape.
	shaped *nettest.Shaped
	// attached says that ADD succeeded, and that nothing has been allowed to undo it since.
	attached bool
	// detached says that its interface must be gone, after a DEL that had to leave files.
	detached bool
	// cleared says that nothing of it may be left.
	cleared bool
	// reaped says that it was cleared by no DEL, and so with nothing to go by but its record.
	reaped bool
	// again says that the namespace has had more than one ADD.
	again bool
	// These say that an earlier life may have leases under the same ID: one that had lost its record, or one in a restored copy.
	reborn, rolledBack bool
	// ports are those that it may hold, and true for those that it must.
	ports  map[port]bool
	result nettest.Result
	// addresses are those that it had after ADD.
	addresses []netip.Addr
	// restored are the addresses on which a restored copy may have given it leases.
	restored []netip.Addr
	damage
}

// damage is what faults have done to a container since its last ADD that succeeded.
type damage struct {
	// A file is corrupted by itself, and lost with all others, which any ADD must notice. Import ends these two.
	corruptRecord, lostRecord bool
	corruptLease, lostLease   bool
	// copied says that the run directory has a copy of its record, from which an import can put that back.
	copied bool
	// forgotten says that the run directory may have lost its note of the ports that have passed to another sandbox.
	forgotten bool
	// imported says that it may have no record that can be put back, and so is known only by what the kernel and the leases tell.
	imported bool
	// located says that an import has had the chance to note which namespace has its macvlan.
	located bool
	// ruleless says that its rules went while it had no record, so nothing can restore them.
	ruleless bool
	// deferred says that its third party has been missing, after which only DEL and `cleat gc` need try at once.
	deferred bool
}

func (c *container) recordless() bool { return c.corruptRecord || c.lostRecord }

func (c *container) byReference() bool { return c.added.How == byReference }

func (c *container) silent() bool { return c.shaped != nil && c.shaped.Shape.Silent() }

// spaces returns its living namespaces.
func (c *container) spaces() []*nettest.Container {
	switch {
	case c.space == nil:
		return nil
	case c.shaped != nil:
		return c.shaped.Spaces
	}
	return []*nettest.Container{c.space}
}

// user returns the namespace that uses one of its addresses.
func (c *container) user(addr netip.Addr) *nettest.Container {
	if c.shaped != nil {
		return c.shaped.Users[addr]
	}
	return c.space
}

func (c *container) unsettle() {
	c.attached = false
	for p := range c.ports {
		c.ports[p] = false
	}
}

func (c *container) clear() {
	c.cleared, c.reaped, c.ports, c.damage = true, false, nil, damage{}
	c.reborn, c.rolledBack, c.restored = false, false, nil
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

func (c *container) claims(p port) bool { _, may := c.ports[p]; return may }

func (c *container) mayRegain(ports []port) {
	for _, p := range ports {
		if !c.claims(p) {
			c.ports[p] = false
		}
	}
}

func (c *container) mayHold(p port) bool { return c.claims(p) && c.space != nil }

func (c *container) mayOwn(lease ipam.Lease) bool {
	return lease.Owner().ContainerID == containerID(c.added.Name) || c.corruptLease && lease.Owner().IfName == ""
}

// adding reports whether the step has an ADD of the container.
func (s step) adding(c *container) bool { return s.has(add, c) }

func (s step) has(v verb, c *container) bool {
	return slices.ContainsFunc(s, func(o op) bool { return o.Do == v && o.Name == c.added.Name })
}

func (s step) corruptsHints() bool {
	return slices.ContainsFunc(s, func(o op) bool { return o.Do == corrupt && o.How == hints })
}

// endsCopy reports whether the step may delete or damage the copy of a container's record.
func (s step) endsCopy(c *container) bool {
	return s.corruptsHints() || s.count(reboot) > 0 || s.has(add, c) || s.has(del, c) || s.has(gc, c) || c.space == nil || s.has(die, c)
}
