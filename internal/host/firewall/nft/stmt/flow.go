package stmt

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

var (
	// SourcePort is the same in TCP, UDP and SCTP.
	SourcePort = Payload(expr.PayloadBaseTransportHeader, 0, 2)
	// FromHost matches a packet whose source is an address of the host's.
	FromHost = sourceType.Compare(expr.CmpOpEq, Word(unix.RTN_LOCAL))
	// NotFromHost matches any other packet.
	NotFromHost = sourceType.Compare(expr.CmpOpNeq, Word(unix.RTN_LOCAL))

	sourceType = Field{4, func(register uint32) expr.Any {
		return &expr.Fib{Register: register, FlagSADDR: true, ResultADDRTYPE: true}
	}}
)

// Refresh starts the timeout of a set's element again.
func Refresh(set string, fields ...Field) Clause {
	return append(loadKey(1, fields...), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE})
}
