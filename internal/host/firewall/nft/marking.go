package nft

import (
	"encoding/binary"
	"math"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// markingOf reads what a rule does to marks.
func (c *Conn) markingOf(id TableID, rule object) (marking model.Marking, err error) {
	loaded := otherField
	// bits are those that may be on in the register, apart from the ones that a mark had before.
	var bits uint32
	limitTo := func(values ...kernel.Attributes) {
		// In a bridge's or a device's table the link may be a port, while routing sees its master.
		if (loaded == inName || loaded == inIndex) && id.Family != nftables.TableFamilyBridge &&
			id.Family != nftables.TableFamilyNetdev {
			marking.In = linkNames(values, loaded == inIndex)
		}
	}
	for _, expression := range rule.At(unix.NFTA_RULE_EXPRESSIONS).All() {
		data := expression.At(unix.NFTA_EXPR_DATA)
		switch name := expression.At(unix.NFTA_EXPR_NAME).Text(); name {
		case "meta", "ct":
			var stores bool
			if loaded, stores = fieldOf(name, data); stores && (loaded == packetMark || loaded == connectionMark) {
				marking.Bits |= bits
				marking.WritesConnection = marking.WritesConnection || loaded == connectionMark
			} else if bits = math.MaxUint32; loaded == packetMark || loaded == connectionMark {
				bits = 0
			}
		case "immediate":
			bits = markIn(data.At(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE))
		case "bitwise":
			mask, xor := data.At(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE), data.At(unix.NFTA_BITWISE_XOR, unix.NFTA_DATA_VALUE)
			bits = bits&markIn(mask) | markIn(xor)
		case "cmp":
			if data.At(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_EQ {
				limitTo(data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE))
			}
		case "lookup":
			switch into := data.At(unix.NFTA_LOOKUP_DREG); {
			case into != nil && into.Number() == unix.NFT_REG_VERDICT: // The chains that a verdict map leads to are not followed.
				marking.Bits, marking.WritesConnection = model.UnknownMarking.Bits, true
			case into != nil:
				bits = math.MaxUint32
			case (loaded == inName || loaded == inIndex) && data.At(unix.NFTA_LOOKUP_FLAGS).Number()&unix.NFT_LOOKUP_F_INV == 0:
				var keys []kernel.Attributes
				if keys, err = c.acceptedKeys(id, data.At(unix.NFTA_LOOKUP_SET).Text()); err != nil {
					return model.UnknownMarking, err
				}
				limitTo(keys...)
			}
		case "target":
			target := model.TargetMarking(data.At(unix.NFTA_TARGET_NAME).Text(),
				data.At(unix.NFTA_TARGET_REV).Number(), data.At(unix.NFTA_TARGET_INFO))
			marking.Bits |= target.Bits
			marking.WritesConnection = marking.WritesConnection || target.WritesConnection
		default:
			loaded, bits = otherField, math.MaxUint32
		}
	}
	return marking, nil
}

// markIn decodes a register's value. Anything that is not a mark's size counts as all bits.
func markIn(value []byte) uint32 {
	if len(value) != 4 {
		return math.MaxUint32
	}
	return binary.NativeEndian.Uint32(value)
}

// hookRole reports whether a chain is one where programs set marks, and whether it runs before the routing decision.
// NAT chains do not count: kube-proxy has thousands of them, and routing rules do not read the marks for masquerading.
func hookRole(chain object) (mayMark, beforeRouting bool) {
	hook := chain.At(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM)
	if hook == nil || chain.At(unix.NFTA_CHAIN_TYPE).Text() == string(nftables.ChainTypeNAT) {
		return false, false
	}
	const inetIngress = 5 // NF_INET_INGRESS, from Linux 5.10.
	// Every family has the number 0 for its first hook. A bridge's input hook also comes before IP sees the packet.
	number := hook.Number()
	return true, number == unix.NF_INET_PRE_ROUTING || number == inetIngress ||
		chain.family == nftables.TableFamilyBridge && number == unix.NF_INET_LOCAL_IN
}
