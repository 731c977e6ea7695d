// Package conntrack finds, follows and deletes the kernel's conntrack entries.
//
// A node can have a million entries, so this package streams the dump and keeps only the selected ones. The libraries
// hold the whole dump in memory, and cannot have the kernel filter it by port. Beside 100,000 entries, ti-mo/conntrack
// takes 148 MB and 0.77 s of CPU, and vishvananda/netlink 48 MB and 0.60 s. Select takes 8 MB and 0.30 s,
// or 3 MB and 0.04 s for one port.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Entry is one conntrack entry.
type Entry struct {
	Protocol ledger.Protocol
	// Client and Dialled are the source and the destination of the first packet, before translation.
	Client, Dialled netip.AddrPort
	// Server is the destination after translation, which is where replies come from.
	Server netip.AddrPort
	// ClientAsSeen is the source after translation, which is where replies go.
	ClientAsSeen netip.AddrPort
	Mark         uint32
	Zone         uint16
	// ICMPType and ICMPCode are those of the first packet, in either family.
	ICMPType, ICMPCode uint8
}

// These are CTA_PROTO_ICMP_TYPE and the like, which the library lacks.
const icmpType, icmpCode, icmpv6Type, icmpv6Code = 5, 6, 8, 9

func entryOf(found kernel.Attributes) (e Entry) {
	end := func(tuple, v4, v6, port uint16) netip.AddrPort {
		addresses, number := found.At(tuple, nl.CTA_TUPLE_IP), uint16(0)
		if raw := found.At(tuple, nl.CTA_TUPLE_PROTO, port); len(raw) == 2 {
			number = binary.BigEndian.Uint16(raw)
		}
		if raw := addresses.At(v4); raw != nil {
			return netip.AddrPortFrom(kernel.Addr([]byte(raw)), number)
		}
		return netip.AddrPortFrom(kernel.Addr([]byte(addresses.At(v6))), number)
	}
	e.Client = end(nl.CTA_TUPLE_ORIG, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	e.Dialled = end(nl.CTA_TUPLE_ORIG, nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	e.Server = end(nl.CTA_TUPLE_REPLY, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	e.ClientAsSeen = end(nl.CTA_TUPLE_REPLY, nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	if number := found.At(nl.CTA_TUPLE_REPLY, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM); len(number) == 1 {
		e.Protocol = ledger.ProtocolOf(number[0])
	}
	if e.Protocol.Number() == 0 {
		first := found.At(nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_PROTO)
		for _, at := range [][2]uint16{{icmpType, icmpCode}, {icmpv6Type, icmpv6Code}} {
			if kind, code := first.At(at[0]), first.At(at[1]); len(kind) == 1 && len(code) == 1 {
				e.ICMPType, e.ICMPCode = kind[0], code[0]
			}
		}
	}
	if e.Mark = found.At(nl.CTA_MARK).Number(); len(found.At(nl.CTA_ZONE)) == 2 {
		e.Zone = binary.BigEndian.Uint16(found.At(nl.CTA_ZONE))
	}
	return e
}

// Empty reports whether the caller's namespace is known to have no entry.
func Empty() bool {
	count, _ := kernel.Sysctl("net/netfilter/nf_conntrack_count").Get()
	return count == "0"
}

// Filter selects the entries of interest, so that the kernel need not send the others. It only saves work, and callers
// must still test each entry: Linux before 5.8 applies only the family. The zero value passes all entries.
type Filter struct {
	Family kernel.Family
	// Protocol requires Family to be set. Port is the original destination port, and requires Protocol.
	Protocol ledger.Protocol
	Port     uint16
	// Translated passes only the entries whose destination has been translated, and SourceTranslated those whose source has.
	Translated, SourceTranslated bool
}

// These are from linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h, and the filter's bits are from the
// kernel's nf_conntrack_netlink.c.
const (
	ctaFilter, ctaStatusMask = 25, 26
	ctaFilterOrigFlags       = 1
	byProtocol, byPort       = 1 << 3, 1 << 5
	statusSNAT, statusDNAT   = 1 << 4, 1 << 5
)

func (f Filter) request() *nl.NetlinkRequest {
	request := newRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, byte(f.Family))
	if f.Protocol != "" {
		tuple, flags := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil), uint32(byProtocol)
		transport := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
		transport.AddRtAttr(nl.CTA_PROTO_NUM, []byte{f.Protocol.Number()})
		if f.Port != 0 {
			transport.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(f.Port))
			flags |= byPort
		}
		filter := nl.NewRtAttr(unix.NLA_F_NESTED|ctaFilter, nil)
		filter.AddRtAttr(ctaFilterOrigFlags, nl.Uint32Attr(flags))
		request.AddData(tuple)
		request.AddData(filter)
	}
	var status uint32
	if f.Translated {
		status |= statusDNAT
	}
	if f.SourceTranslated {
		status |= statusSNAT
	}
	if status != 0 {
		request.AddData(nl.NewRtAttr(nl.CTA_STATUS, nl.BEUint32Attr(status)))
		request.AddData(nl.NewRtAttr(ctaStatusMask, nl.BEUint32Attr(status)))
	}
	return request
}

func newRequest(kind, flags int, family byte) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|kind, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

// Selection is a list of entries that are to be changed or deleted.
type Selection []selected

type selected struct {
	Entry
	// message is the entry as the kernel sent it.
	message []byte
}

// request returns a request about the entry that has the given tuple of this one, in either direction. It also copies the
// zone, and the attributes listed in also.
func (s selected) request(kind int, tuple uint16, also ...uint16) *nl.NetlinkRequest {
	request, found := newRequest(kind, unix.NLM_F_ACK, s.message[0]), s.attributes()
	request.AddData(nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, found.At(tuple)))
	for _, kind := range append(also, nl.CTA_ZONE) {
		if value := found.At(kind); value != nil {
			request.AddData(nl.NewRtAttr(int(kind), value))
		}
	}
	return request
}

// Select returns the entries that pass a test.
func Select(filter Filter, test func(Entry) bool) (all Selection, _ error) {
	err := filter.dump(func(message []byte) {
		if entry := entryOf(message[nl.SizeofNfgenmsg:]); test(entry) {
			all = append(all, selected{entry, slices.Clone(message)})
		}
	})
	if err != nil {
		return nil, err
	}
	return all, nil
}

func (f Filter) dump(visit func(message []byte)) error {
	err := f.request().ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		visit(message)
		return true
	})
	if err != nil {
		return fmt.Errorf("list conntrack entries (this needs the module nf_conntrack_netlink): %w", err)
	}
	return nil
}

// Without returns the selection without the entries for which excluded is true.
func (s Selection) Without(excluded func(Entry) bool) Selection {
	return slices.DeleteFunc(s, func(one selected) bool { return excluded(one.Entry) })
}

// Delete deletes the entries that still exist. Each request has the entry's ID, so a new connection with the
// same ports is left alone.
func (s Selection) Delete() error {
	_, err := s.each(func(one selected) *nl.NetlinkRequest {
		return one.request(nl.IPCTNL_MSG_CT_DELETE, nl.CTA_TUPLE_ORIG, nl.CTA_ID)
	})
	if err != nil {
		return fmt.Errorf("delete a conntrack entry: %w", err)
	}
	return nil
}

// SetMark sets the mark of the entries that still exist.
func (s Selection) SetMark(mark uint32) error {
	_, err := s.each(func(one selected) *nl.NetlinkRequest {
		request := one.request(nl.IPCTNL_MSG_CT_NEW, nl.CTA_TUPLE_ORIG)
		request.AddData(nl.NewRtAttr(nl.CTA_MARK, nl.BEUint32Attr(mark)))
		return request
	})
	if err != nil {
		return fmt.Errorf("mark a conntrack entry: %w", err)
	}
	return nil
}

// Reversed is for a selection that has been deleted. A reply that was still in flight makes a new entry, with the server
// as its client. Reversed returns those entries.
func (s Selection) Reversed() (Selection, error) {
	found, err := s.each(func(one selected) *nl.NetlinkRequest { return one.request(nl.IPCTNL_MSG_CT_GET, nl.CTA_TUPLE_REPLY) })
	if err != nil {
		return nil, fmt.Errorf("look up a conntrack entry: %w", err)
	}
	servers := map[netip.AddrPort]bool{}
	for _, one := range s {
		servers[one.Server] = true
	}
	return found.Without(func(entry Entry) bool { return !servers[entry.Client] }), nil
}

// each sends a request for each entry, and returns the entries in the answers. An entry that no
// longer exists is not an error.
func (s Selection) each(build func(selected) *nl.NetlinkRequest) (answers Selection, _ error) {
	if len(s) == 0 {
		return nil, nil
	}
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	shared := map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	for _, one := range s {
		request := build(one)
		request.Sockets = shared
		messages, err := request.Execute(unix.NETLINK_NETFILTER, 0)
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return nil, err
		}
		for _, message := range messages {
			answers = append(answers, selected{entryOf(message[nl.SizeofNfgenmsg:]), slices.Clone(message)})
		}
	}
	return answers, nil
}
