package nft

import (
	"bytes"
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
)

// field is what an expression has loaded, as far as a model.Scope needs to know.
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
	// destination is the address, or its type.
	destination
	// Only a model.Selector has these.
	protocol
	sourcePort
	destinationPort
)

var (
	metaFields = map[uint32]field{
		unix.NFT_META_IIFNAME: inName, unix.NFT_META_IIF: inIndex, unix.NFT_META_OIFNAME: outName, unix.NFT_META_OIF: outIndex,
		unix.NFT_META_NFPROTO: packetFamily, unix.NFT_META_MARK: packetMark,
	}
	conntrackFields = map[uint32]field{unix.NFT_CT_STATE: connectionState, unix.NFT_CT_MARK: connectionMark}
	// listedFields are those whose sets are small enough to read.
	listedFields = []field{inName, inIndex, outName, outIndex, connectionState, packetFamily}
)

// fieldOf decodes a "meta" or a "ct" expression. stores says that it sets the field, and does not load it.
func fieldOf(name string, data kernel.Attributes) (_ field, stores bool) {
	if name == "ct" {
		return conntrackFields[data.At(unix.NFTA_CT_KEY).Number()], data.At(unix.NFTA_CT_SREG) != nil
	}
	return metaFields[data.At(unix.NFTA_META_KEY).Number()], data.At(unix.NFTA_META_SREG) != nil
}

// scopeOf reads a rule's matches. It asks for a set's elements only if they are links or states.
func (c *Conn) scopeOf(id TableID, expressions []kernel.Attributes) (_ model.Scope, err error) {
	scope, loaded := model.Scope{Wide: true}, otherField
	var mask kernel.Attributes
	for _, expression := range expressions {
		data := expression.At(unix.NFTA_EXPR_DATA)
		switch name := expression.At(unix.NFTA_EXPR_NAME).Text(); name {
		case "counter", "log", "immediate", "objref", "reject":
		case "target":
			scope.Wide = data.At(unix.NFTA_TARGET_NAME).Text() == "REJECT"
		case "match":
			scope.Narrow(data.At(unix.NFTA_MATCH_NAME).Text(), data.At(unix.NFTA_MATCH_INFO))
		case "meta", "ct":
			var stores bool
			loaded, stores = fieldOf(name, data)
			scope.Wide, mask = !stores, nil
		case "payload":
			loaded, mask = addressField(data), nil
		case "fib":
			loaded, mask = destination, nil
			scope.Wide = data.At(unix.NFTA_FIB_RESULT).Number() == unix.NFT_FIB_RESULT_ADDRTYPE &&
				data.At(unix.NFTA_FIB_FLAGS).Number()&unix.NFTA_FIB_F_DADDR != 0
		case "bitwise":
			mask = data.At(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE)
		case "cmp":
			value := data.At(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)
			negated := data.At(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_NEQ
			if loaded == connectionState && mask != nil { // nft tests whether any of the mask's bits is set.
				value, negated = mask, !negated
			}
			if isMark := loaded == packetMark || loaded == connectionMark; isMark && scope.Mark == nil {
				scope.Mark = &model.MarkMatch{Value: markIn(value), Mask: markIn(mask), Negated: negated}
			} else {
				match(&scope, loaded, []kernel.Attributes{value}, negated)
			}
		case "lookup":
			var keys []kernel.Attributes
			if scope.Mapped = data.At(unix.NFTA_LOOKUP_DREG) != nil; slices.Contains(listedFields, loaded) {
				keys, err = c.acceptedKeys(id, data.At(unix.NFTA_LOOKUP_SET).Text())
			}
			if match(&scope, loaded, keys, data.At(unix.NFTA_LOOKUP_FLAGS).Number()&unix.NFT_LOOKUP_F_INV != 0); scope.Mapped &&
				len(keys) == 0 {
				scope.Wide = false
			}
		default:
			scope.Wide = false
		}
		if !scope.Wide || err != nil {
			return model.Scope{}, err
		}
	}
	return scope, nil
}

// addressField recognises "saddr" and "daddr" of either family. A prefix of whole bytes loads only those.
func addressField(payload kernel.Attributes) field {
	offset, length := payload.At(unix.NFTA_PAYLOAD_OFFSET).Number(), payload.At(unix.NFTA_PAYLOAD_LEN).Number()
	switch {
	case payload.At(unix.NFTA_PAYLOAD_BASE).Number() != unix.NFT_PAYLOAD_NETWORK_HEADER:
	case offset == 12, offset == 8 && length > 1:
		return sourceAddress
	case offset == 16, offset == 24:
		return destination
	}
	return otherField
}

// match narrows a scope to the packets whose field has one of the values, or none of them if negated.
func match(scope *model.Scope, loaded field, values []kernel.Attributes, negated bool) {
	switch loaded {
	case inName, inIndex:
		if scope.Source = true; !negated {
			scope.In = linkNames(values, loaded == inIndex)
		}
	case outName, outIndex:
		scope.Out, scope.ExceptOut = linkNames(values, loaded == outIndex), negated
		scope.Wide = len(values) > 0
	case sourceAddress:
		scope.Source = true
	case connectionState:
		scope.Wide = negated != slices.ContainsFunc(values, func(states kernel.Attributes) bool {
			return len(states) == 4 && binary.NativeEndian.Uint32(states)&model.NewState != 0
		})
	case destination:
		scope.Wide, scope.ExceptTo = negated, true
	case packetFamily:
	case otherField, packetMark, connectionMark, protocol, sourcePort, destinationPort:
		scope.Wide = false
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
	runs, err := c.dumpElements(id, set)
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

func expressionsOf(rule object) (all []kernel.Attributes) {
	for _, expression := range rule.At(unix.NFTA_RULE_EXPRESSIONS).All() {
		all = append(all, expression)
	}
	return all
}
