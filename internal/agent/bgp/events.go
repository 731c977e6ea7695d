package bgp

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/host/link"
)

var eventGroups = []int{
	unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
}

// isEveryLinks reports whether a prefix is one that the kernel routes to every link, and so says nothing of the host.
func isEveryLinks(prefix netip.Prefix) bool {
	return prefix.Addr().Is6() && (prefix.Addr().IsLinkLocalUnicast() || prefix.Addr().IsMulticast())
}

// concerns reports whether a kernel event calls for reading the table again. Those that the agent's own routes cause do not,
// since listing a large cluster's is slow. Nor do those of pods in its blocks, unless filters read the whole host.
func (t *kernelTable) concerns(event kernel.Event, policy peering.KernelPolicy, wholeHost bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	data := event.Data
	switch event.Type {
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		return wholeHost && len(data) >= unix.SizeofIfAddrmsg && data[3] == unix.RT_SCOPE_UNIVERSE
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		// IPv4 routes vanish with their link, and the kernel does not say so.
		if len(data) < unix.SizeofIfInfomsg {
			return false
		}
		name := bytes.TrimRight(attribute(data[unix.SizeofIfInfomsg:], unix.IFLA_IFNAME), "\x00")
		return wholeHost || t.links[int(number(data[4:]))] || string(name) == link.IPIPDevice
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		if len(data) < unix.SizeofRtMsg || data[4] != unix.RT_TABLE_MAIN || number(data[8:])&unix.RTM_F_CLONED != 0 {
			return false
		}
		family, bits, protocol, attributes := kernel.Family(data[0]), int(data[1]), data[5], data[unix.SizeofRtMsg:]
		prefix := netip.PrefixFrom(family.Any(), 0)
		if bits > 0 {
			prefix = netip.PrefixFrom(kernel.Addr(attribute(attributes, unix.RTA_DST)), bits)
		}
		if number(attribute(attributes, unix.RTA_PRIORITY)) == metric {
			return protocol != t.protocol || event.Type == unix.RTM_DELROUTE && t.installed[prefix] != nil
		}
		_, inPool := policy.PoolOf(prefix)
		unleased := prefix.IsSingleIP() && policy.NeedsRoute(prefix)
		return protocol != t.protocol && !isEveryLinks(prefix) && (wholeHost || !inPool || unleased || protocol == unix.RTPROT_KERNEL)
	}
	return event.Type == kernel.Overrun
}

// attribute returns nil if there is none of that type.
func attribute(attributes []byte, kind uint16) []byte {
	for decoder, err := netlink.NewAttributeDecoder(attributes); err == nil && decoder.Next(); {
		if decoder.Type() == kind {
			return decoder.Bytes()
		}
	}
	return nil
}

func number(data []byte) uint32 {
	if len(data) < 4 {
		return 0
	}
	return binary.NativeEndian.Uint32(data)
}
