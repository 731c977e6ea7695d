package stmt

import (
	"encoding/binary"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
)

// Queue passes a packet to the program that reads a netfilter queue. If none does, the packet goes on.
func Queue(number uint16) Clause {
	return Clause{&expr.Queue{Num: number, Total: 1, Flag: expr.QueueFlagBypass}}
}

// XTablesQueue is Queue for a kernel that has only iptables' target. nft lists it as Queue, and so cannot load it there.
func XTablesQueue(number uint16) Clause {
	// This is struct xt_NFQ_info_v3, with its padding.
	info := make(xt.Unknown, 8)
	for i, field := range []uint16{number, 1, uint16(expr.QueueFlagBypass)} {
		binary.NativeEndian.PutUint16(info[2*i:], field)
	}
	return Clause{&expr.Target{Name: "NFQUEUE", Rev: 3, Info: &info}}
}
