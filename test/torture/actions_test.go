package torture

import (
	"fmt"
	"strings"

	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// action reads from the model all that an operation needs, and returns what runs beside the others.
func (p *player) action(o op) func() outcome {
	c := p.containers[o.Name]
	plain := func(fn func()) func() outcome { return func() outcome { fn(); return outcome{} } }
	switch o.Do {
	case add, del, check, gc:
		call := p.callFor(o, c)
		if call.Kill = o.Kill; o.How == byReference {
			return func() outcome { return p.addByReference(c.space, c.network, call) }
		}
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
			if c != nil {
				p.letGo(c.spaces())
			}
		})
	case reshape:
		if o.Shape == nettest.Plain {
			return plain(c.shaped.Wake)
		}
		return plain(func() { c.shaped = p.Reshape(c.space, c.result, o.Shape) })
	case files:
		return plain(func() {
			if p.handleFiles(o.How); o.How != saved && o.How != noLeases {
				p.noteStrays(func(ipam.Lease) bool { return true })
			}
		})
	case thirdParty:
		if o.How == hung {
			return plain(func() {}) // It is in how the step runs.
		}
		return plain(func() { p.setThirdParty(o.How) })
	case reboot:
		p.noteStrays(func(lease ipam.Lease) bool { return o.Corruption != "" || p.needsRunDir(lease) })
		return plain(func() { p.reboot(o.Corruption) })
	case corrupt:
		paths := p.filesToCorrupt(o, c)
		return plain(func() { p.Corrupt(o.Corruption, paths...); p.ageLeases() })
	case disk:
		return plain(func() {
			if p.setReadOnly(o.How == readOnly); o.How != readOnly {
				p.fillDisk(o.How, o.Room)
			}
		})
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
	case c == nil || o.How == bare && (!c.byReference() || c.space == nil):
		// The link of a living reference container does not say whose it is, so its DEL has the namespace.
		return nettest.Call{ID: containerID(o.Name), IfName: "eth0"}
	}
	call := c.added.call()
	call.Prev = c.result.Raw
	return call
}

func (p *player) filesToCorrupt(o op, c *container) (paths []string) {
	if o.How == hints {
		p.noteStrays(p.needsRunDir)
		return []string{"/run/cleat", stateDir + "/networks/*/last_reserved_ip.*", stateDir + "/cleat/events.log"}
	}
	if o.How != leases {
		if paths = c.network.recordPaths(o.Name); o.How == record {
			paths = paths[:1]
		}
		p.noteStrays(func(lease ipam.Lease) bool { return c.mayOwn(lease) })
	}
	if o.How == leases || o.How == everything {
		// A dead container's leases may be another's by the time that they are corrupted.
		for _, addr := range c.addresses {
			if c.attached && !c.network.foreign() && !c.lostLease {
				paths = append(paths, poolOf(addr).dir()+"/"+addr.String())
			}
		}
	}
	return paths
}

// needsRunDir reports whether only the run directory may say which namespace has a lease.
func (m *model) needsRunDir(lease ipam.Lease) bool {
	return m.any(func(c *container) bool { return (c.recordless() || c.imported) && c.mayOwn(lease) })
}

func (p *player) noteStrays(losesRecord func(ipam.Lease) bool) {
	for addr, lease := range p.leases() {
		if pool := poolOf(addr); (pool.hidden || pool.foreign) && losesRecord(lease) {
			p.strays[addr] = true
		}
	}
}
