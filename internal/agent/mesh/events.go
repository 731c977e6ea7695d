package mesh

import (
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// wantedState is what the last Sync wanted.
type wantedState struct {
	host   Host
	tunnel Tunnel

	// mu is held to add to want, and to read it from outside Sync.
	mu   sync.Mutex
	want table
}

// NeedsSync reports whether a kernel event calls for EnsureDevices and Sync. Events that pods' links
// and the mesh's own writes cause do not, since listing a large cluster's entries is slow.
func (m *Mesh) NeedsSync(event kernel.Event) bool {
	c := m.wanted.Load()
	if c == nil || event.Type == kernel.Overrun {
		return c != nil
	}
	if (event.Type == unix.RTM_NEWLINK || event.Type == unix.RTM_DELLINK) && len(event.Data) >= unix.SizeofIfInfomsg {
		index := number(event.Data[4:])
		return c.host.isUnderlay(index) || c.tunnel.has(index)
	} else if c.affectsUnderlay(event) {
		return true
	}
	entry := decode(event.Type, event.Data, link.ProtocolOf(c.host.Slot))
	if entry == nil {
		return event.Type == unix.RTM_NEWRULE || event.Type == unix.RTM_DELRULE
	} else if own, ok := entry.(Address); ok {
		addr := own.Prefix.Addr()
		if c.host.isUnderlay(own.Link) || addr == c.host.Underlays.Of(kernel.FamilyOf(addr)).Local {
			return true
		}
	}
	c.mu.Lock()
	wanted := c.want[entry.key()]
	c.mu.Unlock()
	switch event.Type {
	case unix.RTM_DELROUTE, unix.RTM_DELNEIGH, unix.RTM_DELADDR, unix.RTM_DELRULE:
		return wanted != nil
	}
	return wanted != entry && (wanted != nil || c.tunnel.owns(entry))
}

// affectsUnderlay reports whether an event is about a default route, or about a route that needs no gateway.
func (c *wantedState) affectsUnderlay(event kernel.Event) bool {
	data := event.Data
	if event.Type != unix.RTM_NEWROUTE && event.Type != unix.RTM_DELROUTE || len(data) < unix.SizeofRtMsg {
		return false
	}
	values, bits, kind, cached := attributesOf(data, unix.SizeofRtMsg), data[1], data[7], number(data[8:])&unix.RTM_F_CLONED != 0
	if kind != unix.RTN_UNICAST || cached || bits == 0 || values[unix.RTA_GATEWAY] != nil {
		return kind == unix.RTN_UNICAST && !cached && bits == 0
	}
	// Each pod's link brings routes to single addresses and to link-local ones.
	dst, index := netip.PrefixFrom(kernel.Addr(values[unix.RTA_DST]), int(bits)), number(values[unix.RTA_OIF])
	return c.host.isUnderlay(index) || !dst.IsSingleIP() && dst.Addr().IsGlobalUnicast() && !c.tunnel.has(index)
}
