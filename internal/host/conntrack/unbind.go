package conntrack

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// These are CTA_NAT_SRC and the like, and IP_CT_TCP_FLAG_BE_LIBERAL, which the library lacks.
const (
	ctaNATSource, ctaNATDestination = 6, 13
	natV4Min, natPorts, natV6Min    = 1, 3, 4
	natPortMin                      = 1
	tcpLiberal                      = 0x08
)

// Unbind lets masqueraded TCP and UDP connections outlast a move of their route to another link.
//
// The kernel binds such an entry to the link that its first packet left by, and deletes it when a packet leaves by another, or
// when that link goes. The binding cannot be changed. So each entry is replaced by one that has the same translation and no link.
func (s Selection) Unbind() error {
	if len(s) == 0 {
		return nil
	}
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return fmt.Errorf("open a socket for conntrack: %w", err)
	}
	defer conn.Close()
	var first error
	for _, one := range s {
		if err := one.unbind(conn); err != nil {
			first = cmp.Or(first, fmt.Errorf("replace the conntrack entry from %s to %s: %w", one.Client, one.Dialled, err))
		}
	}
	return first
}

func (s selected) unbind(conn *netlink.Conn) error {
	state := s.attributes().At(nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE)
	if s.Protocol != ledger.UDP && (len(state) != 1 || state[0] >= nl.TCP_CONNTRACK_TIME_WAIT) {
		return nil
	}
	// A packet that finds no entry ends its connection. In one datagram, the two requests are only microseconds apart.
	var batch []netlink.Message
	for _, request := range []*nl.NetlinkRequest{s.request(nl.IPCTNL_MSG_CT_DELETE, nl.CTA_TUPLE_ORIG, nl.CTA_ID), s.replacement(state)} {
		header := netlink.Header{Type: netlink.HeaderType(request.Type), Flags: netlink.HeaderFlags(request.Flags)}
		batch = append(batch, netlink.Message{Header: header, Data: request.Serialize()[unix.SizeofNlMsghdr:]})
	}
	if _, err := conn.SendMessages(batch); err != nil {
		return err
	}
	_, deleted := conn.Receive()
	_, created := conn.Receive()
	if !errors.Is(deleted, unix.ENOENT) {
		return cmp.Or(deleted, created)
	} else if created != nil {
		return nil // A newer connection has the same ports.
	}
	// The entry was gone, perhaps because its server is, so it must not come back.
	_, err := s.request(nl.IPCTNL_MSG_CT_DELETE, nl.CTA_TUPLE_ORIG).Execute(unix.NETLINK_NETFILTER, 0)
	return err
}

func (s selected) attributes() kernel.Attributes { return s.message[nl.SizeofNfgenmsg:] }

// replacement returns the request that makes the entry again. tcpState is empty for UDP.
func (s selected) replacement(tcpState []byte) *nl.NetlinkRequest {
	request := s.request(nl.IPCTNL_MSG_CT_NEW, nl.CTA_TUPLE_ORIG, nl.CTA_TIMEOUT, nl.CTA_STATUS, nl.CTA_MARK, nl.CTA_LABELS)
	request.Flags |= unix.NLM_F_CREATE | unix.NLM_F_EXCL
	// The kernel translates only where that changes the reply's tuple, so it is given the tuple from before. IPVS changes the
	// server with no such translation.
	server := s.Server
	if s.attributes().At(nl.CTA_STATUS).Number()&statusDNAT != 0 {
		server = s.Dialled
		request.AddData(translation(ctaNATDestination, s.Server))
	}
	request.AddData(translation(ctaNATSource, s.ClientAsSeen))
	request.AddData(replyTuple(s.Protocol, server, s.Client))
	if len(tcpState) > 0 {
		info := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO, nil)
		tcp := info.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO_TCP, nil)
		tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_STATE, slices.Clone(tcpState))
		// The windows cannot be read or set, so they must not be checked. The two bytes are the flags and their mask.
		tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, bytes.Repeat([]byte{tcpLiberal}, 2))
		tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, bytes.Repeat([]byte{tcpLiberal}, 2))
		request.AddData(info)
	}
	return request
}

func translation(kind int, to netip.AddrPort) *nl.RtAttr {
	nat := nl.NewRtAttr(unix.NLA_F_NESTED|kind, nil)
	nat.AddRtAttr(kernel.Pick(kernel.FamilyOf(to.Addr()), natV4Min, natV6Min), to.Addr().AsSlice())
	nat.AddRtAttr(unix.NLA_F_NESTED|natPorts, nil).AddRtAttr(natPortMin, nl.BEUint16Attr(to.Port()))
	return nat
}

func replyTuple(protocol ledger.Protocol, from, to netip.AddrPort) *nl.RtAttr {
	tuple, family := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_REPLY, nil), kernel.FamilyOf(from.Addr())
	addresses := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(kernel.Pick(family, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC), from.Addr().AsSlice())
	addresses.AddRtAttr(kernel.Pick(family, nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST), to.Addr().AsSlice())
	transport := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	transport.AddRtAttr(nl.CTA_PROTO_NUM, []byte{protocol.Number()})
	transport.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(from.Port()))
	transport.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(to.Port()))
	return tuple
}
