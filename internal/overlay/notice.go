package overlay

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
)

// concern is what the last Sync wanted.
type concern struct {
	host   Host
	tunnel Tunnel

	// mu is held to add to want, and to read it from outside Sync.
	mu   sync.Mutex
	want table
}

// Disturbs reports whether a notice calls for Raise and Sync. Those that pods'
// links and the mesh's own writes cause do not, since listing a large cluster's entries is slow.
func (m *Mesh) Disturbs(notice kernel.Notice) bool {
	c := m.concern.Load()
	if c == nil || notice.Type == kernel.Overrun {
		return c != nil
	}
	if (notice.Type == unix.RTM_NEWLINK || notice.Type == unix.RTM_DELLINK) && len(notice.Data) >= unix.SizeofIfInfomsg {
		index := number(notice.Data[4:])
		return c.host.sendsBy(index) || c.tunnel.has(index)
	} else if c.shapesUnderlay(notice) {
		return true
	}
	entry := decode(notice.Type, notice.Data)
	if entry == nil {
		return false
	} else if own, ok := entry.(address); ok && (c.host.sendsBy(own.link) || own.prefix.Addr() == c.host.Underlays.Of(kernel.FamilyOf(own.prefix.Addr())).Local) {
		return true
	}
	c.mu.Lock()
	wanted := c.want[entry.place()]
	c.mu.Unlock()
	if notice.Type == unix.RTM_DELROUTE || notice.Type == unix.RTM_DELNEIGH || notice.Type == unix.RTM_DELADDR {
		return wanted != nil
	}
	return wanted != entry && (wanted != nil || c.tunnel.owns(entry))
}

// shapesUnderlay reports whether a notice is of a default route, or of one that says what the underlay reaches with no gateway.
func (c *concern) shapesUnderlay(notice kernel.Notice) bool {
	data := notice.Data
	if notice.Type != unix.RTM_NEWROUTE && notice.Type != unix.RTM_DELROUTE || len(data) < unix.SizeofRtMsg {
		return false
	}
	values, bits, table, cached := attributesOf(data, unix.SizeofRtMsg), data[1], data[4], number(data[8:])&unix.RTM_F_CLONED != 0
	return table == unix.RT_TABLE_MAIN && !cached && (bits == 0 || values[unix.RTA_GATEWAY] == nil && c.host.sendsBy(number(values[unix.RTA_OIF])))
}
