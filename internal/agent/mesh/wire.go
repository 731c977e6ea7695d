package mesh

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Entries are encoded here and not by vishvananda/netlink, because a cluster can have tens of thousands. For 5,000 VXLAN peers,
// that library took about twice the CPU time to write them (800 ms against 410) and to list them (34 ms against 20),
// and allocated 22 MB for each listing against 5. One decoder also serves both dumps and events.

// blackholeMetric puts a blackhole behind a bridge's route to the same subnet.
const blackholeMetric = 65535

const (
	// MaxStandby is how many standby routes a subnet can have.
	MaxStandby = 8
	// standbyMetric is behind the ordinary metric of both families, and before the blackhole's.
	standbyMetric = 65000
)

func word(value int) []byte { return binary.NativeEndian.AppendUint32(nil, uint32(value)) }

func number(data []byte) int {
	if len(data) < 4 {
		return 0
	}
	return int(binary.NativeEndian.Uint32(data))
}

// encode returns the type and the body of the request that adds an entry. The type that removes it is one higher.
// own is the overlay's routing protocol number.
func encode(entry Entry, own uint8) (add netlink.HeaderType, body []byte) {
	var attributes []netlink.Attribute
	with := func(kind uint16, data []byte) {
		attributes = append(attributes, netlink.Attribute{Type: kind, Data: data})
	}
	neighbour := func(family byte, index int, flags byte, addr netip.Addr, mac MAC) {
		add, body = unix.RTM_NEWNEIGH, append([]byte{family, 0, 0, 0}, word(index)...)
		body = append(binary.NativeEndian.AppendUint16(body, unix.NUD_PERMANENT), flags, unix.RTN_UNICAST)
		with(unix.NDA_DST, addr.AsSlice())
		with(unix.NDA_LLADDR, mac[:])
	}
	switch e := entry.(type) {
	case Address:
		family := kernel.FamilyOf(e.Prefix.Addr())
		header := []byte{byte(family), byte(e.Prefix.Bits()), kernel.Pick[byte](family, 0, unix.IFA_F_NODAD), 0}
		add, body = unix.RTM_NEWADDR, slices.Concat(header, word(e.Link))
		with(unix.IFA_LOCAL, e.Prefix.Addr().AsSlice())
	case Neighbour:
		neighbour(byte(kernel.FamilyOf(e.Addr)), e.Link, 0, e.Addr, e.MAC)
	case Forwarding:
		neighbour(unix.AF_BRIDGE, e.Link, unix.NTF_SELF, e.To, e.MAC)
	case rule:
		family, dstBits, srcBits := byte(kernel.FamilyOf(e.dst.Addr())), byte(e.dst.Bits()), byte(max(e.src.Bits(), 0))
		add, body = unix.RTM_NEWRULE, append([]byte{family, dstBits, srcBits, 0, 0, 0, 0, unix.FR_ACT_TO_TBL}, word(0)...)
		with(unix.FRA_PRIORITY, word(e.priority))
		with(unix.FRA_TABLE, word(e.table))
		with(unix.FRA_PROTOCOL, []byte{own})
		if e.src.IsValid() {
			with(unix.FRA_SRC, e.src.Addr().AsSlice())
		}
		if e.port == 0 {
			with(unix.FRA_DST, e.dst.Addr().AsSlice())
			with(unix.FRA_SUPPRESS_PREFIXLEN, e.suppressed())
		} else {
			with(unix.FRA_IIFNAME, []byte("lo\x00"))
			with(unix.FRA_IP_PROTO, []byte{unix.IPPROTO_UDP})
			with(unix.FRA_SPORT_RANGE, binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(nil, e.port), e.port))
		}
	case Route:
		protocol, scope, kind, flags := cmp.Or(e.protocol, own), byte(unix.RT_SCOPE_UNIVERSE), byte(unix.RTN_UNICAST), 0
		with(unix.RTA_DST, e.Dst.Addr().AsSlice())
		switch {
		case e.Link == 0:
			kind = unix.RTN_BLACKHOLE
			with(unix.RTA_PRIORITY, word(blackholeMetric))
		case e.Via.IsValid():
			with(unix.RTA_GATEWAY, e.Via.AsSlice())
			with(unix.RTA_OIF, word(e.Link))
		default:
			scope = unix.RT_SCOPE_LINK
			with(unix.RTA_OIF, word(e.Link))
		}
		if e.Standby != 0 {
			with(unix.RTA_PRIORITY, word(standbyMetric+int(e.Standby)))
		}
		if e.OnLink {
			flags = unix.RTNH_F_ONLINK
		}
		header := []byte{byte(kernel.FamilyOf(e.Dst.Addr())), byte(e.Dst.Bits()), 0, 0, unix.RT_TABLE_MAIN, protocol, scope, kind}
		add, body = unix.RTM_NEWROUTE, slices.Concat(header, word(flags))
	}
	encoded, _ := netlink.MarshalAttributes(attributes) // Only an attribute of 64 KB would fail.
	return add, append(body, encoded...)
}

// attributesOf indexes the attributes that follow a header. Those that matter have small numbers.
func attributesOf(data []byte, header int) (values [24][]byte) {
	for data = data[header:]; len(data) >= unix.SizeofRtAttr; {
		length, kind := int(binary.NativeEndian.Uint16(data)), int(binary.NativeEndian.Uint16(data[2:]))
		if length < unix.SizeofRtAttr || length > len(data) {
			break
		} else if kind < len(values) {
			values[kind] = data[unix.SizeofRtAttr:length]
		}
		data = data[min(len(data), (length+3)&^3):]
	}
	return values
}

// decode returns the entry that a message adds or removes, or nil if it has no bearing on the overlay's.
func decode(kind uint16, data []byte, own uint8) Entry {
	switch {
	case (kind == unix.RTM_NEWROUTE || kind == unix.RTM_DELROUTE) && len(data) >= unix.SizeofRtMsg:
		return decodeRoute(data, own)
	case (kind == unix.RTM_NEWRULE || kind == unix.RTM_DELRULE) && len(data) >= unix.SizeofRtMsg:
		return decodeRule(data, own)
	case (kind == unix.RTM_NEWNEIGH || kind == unix.RTM_DELNEIGH) && len(data) >= unix.SizeofNdMsg:
		values, index, state := attributesOf(data, unix.SizeofNdMsg), number(data[4:]), binary.NativeEndian.Uint16(data[8:])
		addr, mac := kernel.Addr(values[unix.NDA_DST]), MAC{}
		// An entry that is not permanent gets no MAC address, so that it differs from every wanted entry.
		if state&unix.NUD_PERMANENT != 0 {
			copy(mac[:], values[unix.NDA_LLADDR])
		}
		if data[0] != unix.AF_BRIDGE {
			return Neighbour{index, addr, mac}
		} else if addr.IsValid() && mac != (MAC{}) {
			return Forwarding{index, mac, addr}
		}
	case (kind == unix.RTM_NEWADDR || kind == unix.RTM_DELADDR) && len(data) >= unix.SizeofIfAddrmsg && data[3] == unix.RT_SCOPE_UNIVERSE:
		addr := kernel.Addr(attributesOf(data, unix.SizeofIfAddrmsg)[unix.IFA_ADDRESS])
		return Address{number(data[4:]), netip.PrefixFrom(addr, int(data[1]))}
	}
	return nil
}

// decodeRule recognises Cleat's rules by their protocol number. Before Linux 4.17 rules have none, and it goes by their shape.
func decodeRule(data []byte, own uint8) Entry {
	values, family := attributesOf(data, unix.SizeofRtMsg), kernel.Family(data[0])
	found := rule{
		dst:      netip.PrefixFrom(cmp.Or(kernel.Addr(values[unix.FRA_DST]), family.Any()), int(data[1])),
		priority: number(values[unix.FRA_PRIORITY]), table: number(values[unix.FRA_TABLE]),
	}
	if data[2] > 0 {
		found.src = netip.PrefixFrom(kernel.Addr(values[unix.FRA_SRC]), int(data[2]))
	}
	if ports := values[unix.FRA_SPORT_RANGE]; len(ports) >= 2 {
		found.port = binary.NativeEndian.Uint16(ports)
	}
	shaped := found.table == unix.RT_TABLE_MAIN && found.dst.Bits() > 0 &&
		slices.Equal(values[unix.FRA_SUPPRESS_PREFIXLEN], found.suppressed())
	if protocol := values[unix.FRA_PROTOCOL]; slices.Equal(protocol, []byte{own}) || protocol == nil && shaped {
		return found
	}
	return nil
}

func decodeRoute(data []byte, own uint8) Entry {
	values, table, protocol, kind := attributesOf(data, unix.SizeofRtMsg), data[4], data[5], data[7]
	route := Route{
		Dst: netip.PrefixFrom(kernel.Addr(values[unix.RTA_DST]), int(data[1])), Via: kernel.Addr(values[unix.RTA_GATEWAY]),
		Link: number(values[unix.RTA_OIF]), OnLink: number(data[8:])&unix.RTNH_F_ONLINK != 0,
	}
	if protocol != own {
		route.protocol = protocol
	}
	switch sourceBits, tos, standby := data[2], data[3], number(values[unix.RTA_PRIORITY])-standbyMetric; {
	case table != unix.RT_TABLE_MAIN, !route.Dst.IsValid(), sourceBits != 0, tos != 0:
		return nil
	case kind == unix.RTN_BLACKHOLE && protocol == own:
		return Route{Dst: route.Dst}
	case protocol == own && standby > 0 && standby <= MaxStandby:
		route.Standby = uint8(standby)
	case number(values[unix.RTA_PRIORITY]) != kernel.Pick(kernel.Family(data[0]), 0, 1024):
		return nil
	case kind != unix.RTN_UNICAST, route.Link == 0, protocol == unix.RTPROT_UNSPEC:
		return foreignRoute{route.Dst}
	}
	return route
}

const (
	// maxDumpPart is the most that the kernel puts in one part of a dump.
	maxDumpPart = 32 << 10
	// batchSize is small enough that the socket has room for an error for each request.
	batchSize = 64
)

// routing is a connection to the kernel's routing tables.
type routing struct {
	*netlink.Conn
	// protocol is the number that marks the routes and rules written through this connection.
	protocol uint8
}

func dialRouting(slot ledger.Slot) (routing, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{MessageBufferSize: maxDumpPart})
	if err != nil {
		return routing{}, fmt.Errorf("open a netlink socket: %w", err)
	}
	// An old kernel cannot say in words why it refuses.
	_ = conn.SetOption(netlink.ExtendedAcknowledge, true)
	return routing{conn, link.ProtocolOf(slot)}, nil
}

// list returns the entries of all links.
func (r routing) list() (entries []Entry, _ error) {
	for _, listing := range []struct {
		kind   netlink.HeaderType
		family byte
		header int
	}{
		{unix.RTM_GETADDR, unix.AF_UNSPEC, unix.SizeofIfAddrmsg}, {unix.RTM_GETNEIGH, unix.AF_UNSPEC, unix.SizeofNdMsg},
		{unix.RTM_GETNEIGH, unix.AF_BRIDGE, unix.SizeofIfInfomsg}, {unix.RTM_GETROUTE, unix.AF_UNSPEC, unix.SizeofRtMsg},
		{unix.RTM_GETRULE, unix.AF_UNSPEC, unix.SizeofRtMsg},
	} {
		request := message(listing.kind, netlink.Dump, make([]byte, listing.header))
		request.Data[0] = listing.family
		// What a concurrent change hides looks missing, and writing it again does no harm.
		answers, err := r.Execute(request)
		if err != nil && (listing.kind != unix.RTM_GETRULE || !errors.Is(err, unix.EOPNOTSUPP)) {
			return nil, fmt.Errorf("list routes and neighbours: %w", err)
		}
		for _, answer := range answers {
			if entry := decode(uint16(answer.Header.Type), answer.Data, r.protocol); entry != nil {
				entries = append(entries, entry)
			}
		}
	}
	return entries, nil
}

func message(kind netlink.HeaderType, flags netlink.HeaderFlags, body []byte) netlink.Message {
	return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: body}
}

func (r routing) request(kind netlink.HeaderType, flags netlink.HeaderFlags, body []byte) error {
	_, err := r.Execute(message(kind, netlink.Acknowledge|flags, body))
	return err
}

// addition returns the request that puts an entry in place of old, which may be nil.
func (r routing) addition(entry, old Entry) (kind netlink.HeaderType, flags netlink.HeaderFlags, body []byte) {
	switch kind, body = encode(entry, r.protocol); {
	case entry.key().kind == blackholeKind:
		return kind, netlink.Create | netlink.Append, body
	case entry.key().kind == routeKind && old == nil, entry.key().kind == ruleKind:
		// Otherwise the kernel would replace somebody else's route, or with IPv6 merge the two.
		return kind, netlink.Create | netlink.Excl, body
	}
	return kind, netlink.Create | netlink.Replace, body
}

// addAll sends a batch in one call, and returns the entries that the kernel has refused.
func (r routing) addAll(batch []Entry, old table) (refused []Entry, err error) {
	requests := make([]netlink.Message, 0, len(batch)+1)
	for _, entry := range batch {
		kind, flags, body := r.addition(entry, old[entry.key()])
		requests = append(requests, message(kind, flags, body))
	}
	// The kernel answers only the requests that fail, so the acknowledgement of this last one marks the end.
	requests = append(requests, message(netlink.Noop, netlink.Acknowledge, nil))
	for requests, err = r.SendMessages(requests); err == nil; {
		if _, err = r.Receive(); err == nil {
			return refused, nil
		} else if refusal, ok := errors.AsType[*netlink.OpError](err); ok && refusal.Sequence != 0 {
			if i := int(refusal.Sequence - requests[0].Header.Sequence); i >= 0 && i < len(batch) {
				refused, err = append(refused, batch[i]), nil
			}
		}
	}
	return nil, fmt.Errorf("write routes and neighbours: %w", err)
}

// add puts an entry in place of old, which may be nil.
func (r routing) add(entry, old Entry) error {
	switch err := r.request(r.addition(entry, old)); {
	case err == nil:
		return nil
	case old != nil && r.remove(old) == nil:
		// The old route can itself be what makes the kernel refuse the new one's gateway.
		return r.add(entry, nil)
	case !errors.Is(err, unix.EEXIST):
		return fmt.Errorf("add the %s: %w", entry, err)
	case entry.key().kind == routeKind:
		return fmt.Errorf("the host has another route to %s, which is not the pod network's; "+
			"delete it, or give it a higher metric", entry.key().prefix)
	}
	return nil
}

func (r routing) remove(entry Entry) error {
	kind, body := encode(entry, r.protocol)
	err := r.request(kind+1, 0, body)
	for _, gone := range []error{unix.ESRCH, unix.ENOENT, unix.ENODEV, unix.EADDRNOTAVAIL} {
		if err == nil || errors.Is(err, gone) {
			return nil
		}
	}
	return fmt.Errorf("remove the %s: %w", entry, err)
}

// nextHop is how the kernel would send a packet. It is zero if there is no route.
type nextHop struct {
	link, table int
	source      netip.Addr
	// direct says that there is no gateway.
	direct bool
}

// lookUp asks the kernel as `ip route get` does, so the answer follows the host's routing rules.
// from is the source address and by is the outgoing link. Either may be zero.
func (r routing) lookUp(to, from netip.Addr, by int) nextHop {
	family := kernel.FamilyOf(to)
	flags := kernel.Pick(family, unix.RTM_F_LOOKUP_TABLE, 0)
	header := append([]byte{byte(family), byte(to.BitLen()), byte(from.BitLen()), 0, 0, 0, 0, 0}, word(flags)...)
	attributes := []netlink.Attribute{{Type: unix.RTA_DST, Data: to.AsSlice()}, {Type: unix.RTA_OIF, Data: word(by)}}
	if from.IsValid() {
		attributes = append(attributes, netlink.Attribute{Type: unix.RTA_SRC, Data: from.AsSlice()})
	}
	encoded, _ := netlink.MarshalAttributes(attributes) // Only an attribute of 64 KB would fail.
	answers, err := r.Execute(message(unix.RTM_GETROUTE, 0, append(header, encoded...)))
	if err != nil || len(answers) != 1 || len(answers[0].Data) < unix.SizeofRtMsg || answers[0].Data[7] != unix.RTN_UNICAST {
		return nextHop{}
	}
	values := attributesOf(answers[0].Data, unix.SizeofRtMsg)
	return nextHop{
		link: number(values[unix.RTA_OIF]), table: number(values[unix.RTA_TABLE]),
		source: kernel.Addr(values[unix.RTA_PREFSRC]), direct: values[unix.RTA_GATEWAY] == nil && values[unix.RTA_VIA] == nil,
	}
}
