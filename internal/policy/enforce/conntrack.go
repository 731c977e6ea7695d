package enforce

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Connection is a conntrack entry. Its Flow has the client as it set out, and the server as it answers, which is after translation.
type Connection struct {
	agentapi.Flow
	// Client and Dialled are the ends of its first packet, before translation.
	Client, Dialled netip.AddrPort
}

// Server is the end that answers.
func (c Connection) Server() netip.AddrPort { return netip.AddrPortFrom(c.To.Address, c.Port) }

func connectionOf(entry kernel.Attributes) (c Connection) {
	end := func(tuple, v4, v6, port uint16) netip.AddrPort {
		addresses, number := entry.At(tuple, nl.CTA_TUPLE_IP), uint16(0)
		if raw := entry.At(tuple, nl.CTA_TUPLE_PROTO, port); len(raw) == 2 {
			number = binary.BigEndian.Uint16(raw)
		}
		if raw := addresses.At(v4); raw != nil {
			return netip.AddrPortFrom(kernel.Addr([]byte(raw)), number)
		}
		return netip.AddrPortFrom(kernel.Addr([]byte(addresses.At(v6))), number)
	}
	c.Client = end(nl.CTA_TUPLE_ORIG, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	c.Dialled = end(nl.CTA_TUPLE_ORIG, nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	server := end(nl.CTA_TUPLE_REPLY, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	c.From.Address, c.To.Address, c.Port = c.Client.Addr(), server.Addr(), server.Port()
	if number := entry.At(nl.CTA_TUPLE_REPLY, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM); len(number) == 1 {
		c.Protocol = ledger.ProtocolOf(number[0])
	}
	return c
}

func conntrackRequest(kind, flags int, family byte) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|kind, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

// Forget deletes the entries whose flows are selected.
func Forget(selected func(agentapi.Flow) bool) error {
	entries, err := Select(func(c Connection) bool { return selected(c.Flow) })
	if err != nil {
		return err
	}
	return entries.Delete()
}

// Selection is conntrack entries that are to be deleted.
type Selection []*nl.NetlinkRequest

// Select holds only the selected entries in memory: the library would list all, and a node can have a million.
func Select(selected func(Connection) bool) (deletions Selection, _ error) {
	err := conntrackRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC).ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		if entry := kernel.Attributes(message[nl.SizeofNfgenmsg:]); selected(connectionOf(entry)) {
			// The ID spares a new connection with the same ports.
			deletion := conntrackRequest(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, message[0])
			deletion.AddData(nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, slices.Clone(entry.At(nl.CTA_TUPLE_ORIG))))
			for _, kind := range []uint16{nl.CTA_ZONE, nl.CTA_ID} {
				if value := entry.At(kind); value != nil {
					deletion.AddData(nl.NewRtAttr(int(kind), slices.Clone(value)))
				}
			}
			deletions = append(deletions, deletion)
		}
		return true
	})
	if err != nil {
		return nil, fmt.Errorf("list the tracked connections (this needs the module nf_conntrack_netlink): %w", err)
	}
	return deletions, nil
}

// Delete deletes those that are still there.
func (s Selection) Delete() error {
	if len(s) == 0 {
		return nil
	}
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return fmt.Errorf("open a netlink socket: %w", err)
	}
	defer socket.Close()
	shared := map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	for _, deletion := range s {
		deletion.Sockets = shared
		if _, err := deletion.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete a tracked connection: %w", err)
		}
	}
	return nil
}
