package nft

import (
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// rejected returns what a rule rejects, if it asks nothing of a packet but its family and protocol.
// nft adds those conditions by itself to "reject with tcp reset" and "reject with icmp".
func rejected(expressions kernel.Attributes) model.Protocols {
	// family and protocol are zero for any, and loaded is the one that the next comparison sets.
	var family, protocol uint8
	var loaded *uint8
	for _, expression := range expressions.All() {
		data := expression.At(unix.NFTA_EXPR_DATA)
		name, value := expression.At(unix.NFTA_EXPR_NAME).Text(), data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)
		switch {
		case name == "counter", name == "log":
		case name == "objref" && data.At(unix.NFTA_OBJREF_IMM_TYPE).Number() == unix.NFT_OBJECT_COUNTER:
		case name == "match" && data.At(unix.NFTA_MATCH_NAME).Text() == "comment":
		case name == "limit" && data.At(unix.NFTA_LIMIT_FLAGS).Number()&unix.NFT_LIMIT_F_INV == 0:
		case name == "meta" && data.At(unix.NFTA_META_KEY).Number() == unix.NFT_META_NFPROTO:
			loaded = &family
		case name == "meta" && data.At(unix.NFTA_META_KEY).Number() == unix.NFT_META_L4PROTO, name == "payload" &&
			loadsProtocol(data):
			loaded = &protocol
		case name == "cmp" && loaded != nil && len(value) == 1 && value[0] != 0 &&
			data.At(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_EQ:
			*loaded, loaded = value[0], nil
		case name != "reject" && (name != "target" || data.At(unix.NFTA_TARGET_NAME).Text() != "REJECT"):
			return 0
		case protocol != 0:
			return model.Rejecting(protocol)
		case family == unix.NFPROTO_IPV6:
			return model.RejectsIPv6
		default:
			return model.RejectsTCP
		}
	}
	return 0
}

// loadsProtocol recognises "ip protocol" and "ip6 nexthdr".
func loadsProtocol(payload kernel.Attributes) bool {
	offset := payload.At(unix.NFTA_PAYLOAD_OFFSET).Number()
	return payload.At(unix.NFTA_PAYLOAD_BASE).Number() == unix.NFT_PAYLOAD_NETWORK_HEADER &&
		payload.At(unix.NFTA_PAYLOAD_LEN).Number() == 1 && (offset == 9 || offset == 6)
}
