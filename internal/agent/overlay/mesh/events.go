package mesh

import (
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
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
func (m *Mesh) Disturbs(notice kernel.Event) bool {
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
	entry := decode(notice.Type, notice.Data, link.ProtocolOf(c.host.Slot))
	if entry == nil {
		return notice.Type == unix.RTM_NEWRULE || notice.Type == unix.RTM_DELRULE
	} else if own, ok := entry.(address); ok && (c.host.sendsBy(own.link) || own.prefix.Addr() == c.host.Underlays.Of(kernel.FamilyOf(own.prefix.Addr())).Local) {
		return true
	}
	c.mu.Lock()
	wanted := c.want[entry.place()]
	c.mu.Unlock()
	if notice.Type == unix.RTM_DELROUTE || notice.Type == unix.RTM_DELNEIGH || notice.Type == unix.RTM_DELADDR || notice.Type == unix.RTM_DELRULE {
		return wanted != nil
	}
	return wanted != entry && (wanted != nil || c.tunnel.owns(entry))
}

// shapesUnderlay reports whether a notice is of a default route, or of one that says what a link reaches with no gateway.
func (c *concern) shapesUnderlay(notice kernel.Event) bool {
	data := notice.Data
	if notice.Type != unix.RTM_NEWROUTE && notice.Type != unix.RTM_DELROUTE || len(data) < unix.SizeofRtMsg {
		return false
	}
	values, bits, kind, cached := attributesOf(data, unix.SizeofRtMsg), data[1], data[7], number(data[8:])&unix.RTM_F_CLONED != 0
	if kind != unix.RTN_UNICAST || cached || bits == 0 || values[unix.RTA_GATEWAY] != nil {
		return kind == unix.RTN_UNICAST && !cached && bits == 0
	}
	// Each pod's link brings routes to single addresses and to link-local ones.
	dst, index := netip.PrefixFrom(kernel.Addr(values[unix.RTA_DST]), int(bits)), number(values[unix.RTA_OIF])
	return c.host.sendsBy(index) || !dst.IsSingleIP() && dst.Addr().IsGlobalUnicast() && !c.tunnel.has(index)
}
