package enforce

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// flowOf reads a tracked connection. Its client is as it set out, and its server as it answers, which is after translation.
func flowOf(entry kernel.Attributes) (flow agentapi.Flow) {
	source := func(direction uint16) agentapi.End {
		addresses := entry.At(direction, nl.CTA_TUPLE_IP)
		if v4 := addresses.At(nl.CTA_IP_V4_SRC); v4 != nil {
			return agentapi.End{Address: kernel.Addr([]byte(v4))}
		}
		return agentapi.End{Address: kernel.Addr([]byte(addresses.At(nl.CTA_IP_V6_SRC)))}
	}
	flow.From, flow.To = source(nl.CTA_TUPLE_ORIG), source(nl.CTA_TUPLE_REPLY)
	transport := entry.At(nl.CTA_TUPLE_REPLY, nl.CTA_TUPLE_PROTO)
	if number := transport.At(nl.CTA_PROTO_NUM); len(number) == 1 {
		flow.Protocol = ledger.ProtocolOf(number[0])
	}
	if port := transport.At(nl.CTA_PROTO_SRC_PORT); len(port) == 2 {
		flow.Port = binary.BigEndian.Uint16(port)
	}
	return flow
}

func conntrackRequest(kind, flags int, family byte) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|kind, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

// Forget deletes the tracked connections that are doomed, and returns how many. It
// holds only those in memory: the library would list all, and a node can have a million.
func Forget(doomed func(agentapi.Flow) bool) (count int, _ error) {
	var deletions []*nl.NetlinkRequest
	err := conntrackRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC).ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		if entry := kernel.Attributes(message[nl.SizeofNfgenmsg:]); doomed(flowOf(entry)) {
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
		return 0, fmt.Errorf("list the tracked connections (this needs the module nf_conntrack_netlink): %w", err)
	}
	if len(deletions) == 0 {
		return 0, nil
	}
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return 0, fmt.Errorf("open a netlink socket: %w", err)
	}
	defer socket.Close()
	shared := map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	for _, deletion := range deletions {
		deletion.Sockets = shared
		if _, err := deletion.Execute(unix.NETLINK_NETFILTER, 0); err == nil {
			count++
		} else if !errors.Is(err, unix.ENOENT) {
			return count, fmt.Errorf("delete a tracked connection: %w", err)
		}
	}
	return count, nil
}
