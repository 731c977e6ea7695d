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
	underlay := func(index int) bool {
		return index != 0 && (index == c.host.Underlays.V4.Index || index == c.host.Underlays.V6.Index)
	}
	if (notice.Type == unix.RTM_NEWLINK || notice.Type == unix.RTM_DELLINK) && len(notice.Data) >= unix.SizeofIfInfomsg {
		index := number(notice.Data[4:])
		return underlay(index) || c.tunnel.has(index)
	}
	entry := decode(notice.Type, notice.Data)
	if entry == nil {
		return false
	} else if own, ok := entry.(address); ok && underlay(own.link) {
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
