package nft

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
)

// field is what an expression has loaded, as far as a model.Passage cares.
type field int

const (
	otherField field = iota
	inName
	inIndex
	outName
	outIndex
	sourceAddress
	connectionState
	packetFamily
	packetMark
	connectionMark
)

var (
	metaFields = map[uint32]field{
		unix.NFT_META_IIFNAME: inName, unix.NFT_META_IIF: inIndex, unix.NFT_META_OIFNAME: outName, unix.NFT_META_OIF: outIndex,
		unix.NFT_META_NFPROTO: packetFamily, unix.NFT_META_MARK: packetMark,
	}
	conntrackFields = map[uint32]field{unix.NFT_CT_STATE: connectionState, unix.NFT_CT_MARK: connectionMark}
)

// fieldOf decodes a "meta" or a "ct" expression. stores says that it sets the field, and does not load it.
func fieldOf(name string, data kernel.Attributes) (_ field, stores bool) {
	if name == "ct" {
		return conntrackFields[data.At(unix.NFTA_CT_KEY).Number()], data.At(unix.NFTA_CT_SREG) != nil
	}
	return metaFields[data.At(unix.NFTA_META_KEY).Number()], data.At(unix.NFTA_META_SREG) != nil
}

// passageOf reads a rule's matches. It asks for a set's elements only if they are links or states.
func (c *Conn) passageOf(id TableID, rule object) (_ model.Passage, err error) {
	passage, loaded := model.Passage{Wide: true}, otherField
	var mask kernel.Attributes
	for _, expression := range rule.At(unix.NFTA_RULE_EXPRESSIONS).All() {
		data := expression.At(unix.NFTA_EXPR_DATA)
		switch expression.At(unix.NFTA_EXPR_NAME).Text() {
		case "counter", "log", "immediate", "objref":
		case "match":
			passage.Wide = model.AdmitsNew(data.At(unix.NFTA_MATCH_NAME).Text(), data.At(unix.NFTA_MATCH_INFO))
		case "meta":
			loaded, mask = metaFields[data.At(unix.NFTA_META_KEY).Number()], nil
		case "ct":
			loaded, mask = connectionState, nil
			passage.Wide = data.At(unix.NFTA_CT_KEY).Number() == unix.NFT_CT_STATE
		case "payload":
			loaded, mask = sourceAddress, nil
			passage.Wide = loadsSource(data)
		case "bitwise":
			mask = data.At(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE)
		case "cmp":
			value, negated := data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE), data.At(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_NEQ
			if loaded == connectionState && mask != nil { // nft tests whether any of the mask's bits is set.
				value, negated = mask, !negated
			}
			match(&passage, loaded, []kernel.Attributes{value}, negated)
		case "lookup":
			var keys []kernel.Attributes
			if passage.Mapped = data.At(unix.NFTA_LOOKUP_DREG) != nil; loaded != otherField && loaded != sourceAddress {
				keys, err = c.acceptedKeys(id, data.At(unix.NFTA_LOOKUP_SET).Text())
			}
			if match(&passage, loaded, keys, data.At(unix.NFTA_LOOKUP_FLAGS).Number()&unix.NFT_LOOKUP_F_INV != 0); passage.Mapped && len(keys) == 0 {
				passage.Wide = false
			}
		default:
			passage.Wide = false
		}
		if !passage.Wide || err != nil {
			return model.Passage{}, err
		}
	}
	return passage, nil
}

// loadsSource recognises "ip saddr" and "ip6 saddr". A prefix of whole bytes loads only those.
func loadsSource(payload kernel.Attributes) bool {
	offset, length := payload.At(unix.NFTA_PAYLOAD_OFFSET).Number(), payload.At(unix.NFTA_PAYLOAD_LEN).Number()
	return payload.At(unix.NFTA_PAYLOAD_BASE).Number() == unix.NFT_PAYLOAD_NETWORK_HEADER && (offset == 12 || offset == 8 && length > 1)
}

// match narrows a passage to the packets whose field has one of the values, or none of them if negated.
func match(passage *model.Passage, loaded field, values []kernel.Attributes, negated bool) {
	switch loaded {
	case inName, inIndex:
		if passage.Source = true; !negated {
			passage.In = linkNames(values, loaded == inIndex)
		}
	case outName, outIndex:
		passage.Out, passage.ExceptOut = linkNames(values, loaded == outIndex), negated
		passage.Wide = len(values) > 0
	case sourceAddress:
		passage.Source = true
	case connectionState:
		passage.Wide = negated != slices.ContainsFunc(values, func(states kernel.Attributes) bool {
			return len(states) == 4 && binary.NativeEndian.Uint32(states)&model.NewState != 0
		})
	case packetFamily:
	case otherField, packetMark, connectionMark:
		passage.Wide = false
	}
}

// linkNames has "" for the index of a link that is gone.
func linkNames(values []kernel.Attributes, indexes bool) (names []string) {
	for _, value := range values {
		name, _, whole := bytes.Cut(value, []byte{0})
		switch {
		case indexes && len(value) == 4:
			names = append(names, link.NameOf(int(binary.NativeEndian.Uint32(value))))
		case whole:
			names = append(names, string(name))
		default:
			names = append(names, string(name)+"*")
		}
	}
	return names
}

// acceptedKeys lists a set, or the keys for which a verdict map accepts.
func (c *Conn) acceptedKeys(id TableID, set string) (keys []kernel.Attributes, _ error) {
	runs, err := c.ask(unix.NFT_MSG_GETSETELEM, netlink.Dump, id.Family, named(unix.NFTA_SET_ELEM_LIST_TABLE, id.Name), named(unix.NFTA_SET_ELEM_LIST_SET, set))
	for _, run := range runs {
		for _, found := range run.At(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			key, data := found.At(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE), found.At(unix.NFTA_SET_ELEM_DATA)
			ends := found.At(unix.NFTA_SET_ELEM_FLAGS).Number()&unix.NFT_SET_ELEM_INTERVAL_END != 0
			if key != nil && !ends && (data == nil || verdictOf(data.At(unix.NFTA_DATA_VERDICT)) == model.Accept) {
				keys = append(keys, key)
			}
		}
	}
	return keys, err
}
