package nft

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// rangesChain holds the rules of every port range. A map with ranges in its keys would need
// Linux 5.6. It has hooks of its own, so a host with no range pays nothing for them.
const rangesChain = "ranges"

func rangeHooks() []model.Item {
	return append(hooksTo(rangesChain, rangesChain+"_"), chain{name: rangesChain})
}

// portRange is two rules with one comment, which begins with the owner's tag.
// The first runs the policy's chain, and the second translates what comes back from it.
type portRange struct {
	comment string
	rules   int

	// These are unset in one that was read.
	mapping ledger.Mapping
	target  netip.Addr
	policy  string
}

func newPortRange(mapping ledger.Mapping, target netip.Addr, policy string, owner ledger.Tag) portRange {
	comment := fmt.Sprintf("%s %s #%s", owner, mapping, model.Hash(target, mapping.ContainerPort, policy))
	return portRange{comment, 2, mapping, target, policy}
}

func (r portRange) Label() model.Label {
	label := model.Label{Key: "rules " + rangesChain + " " + r.comment, Value: strconv.Itoa(r.rules)}
	word, _, _ := strings.Cut(r.comment, " ")
	if tag, ok := ledger.ParseTag(word); ok {
		label.Owner = tag
	}
	return label
}

// render returns the two rules. shift names the map from shiftedPorts, if the range has one.
func (r portRange) render(shift *nftables.Set) []rule {
	family := kernel.FamilyOf(r.target)
	match := stmt.IsFamily(family)
	if host := r.mapping.HostIP; !host.IsUnspecified() {
		match = append(match, stmt.Destination(family).Equals(host.AsSlice())...)
	}
	match = slices.Concat(match, stmt.IsProtocol(r.mapping.Protocol.Number()),
		stmt.DestinationPort.Between(stmt.Port(r.mapping.HostPort), stmt.Port(r.mapping.HostPortEnd)))
	address := stmt.Clause{&expr.Immediate{Register: 1, Data: r.target.AsSlice()}}
	translate := stmt.Clause{&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1}}
	if shift != nil {
		lookUp := stmt.LookUp(shift.Name, 2, stmt.DestinationPort)
		lookUp[len(lookUp)-1].(*expr.Lookup).SetID = shift.ID
		translate = slices.Concat(lookUp, stmt.DNAT(family))
	}
	return []rule{{r.comment, slices.Concat(match, stmt.Jump(r.policy))}, {r.comment, slices.Concat(match, address, translate)}}
}

// shiftedPorts maps each host port to the container's, as nftables cannot add. It is empty if the numbers are the same.
func (r portRange) shiftedPorts() (elements []nftables.SetElement) {
	if r.mapping.Shift() == 0 {
		return nil
	}
	for port := int(r.mapping.HostPort); port <= int(r.mapping.HostPortEnd); port++ {
		elements = append(elements,
			nftables.SetElement{Key: stmt.Port(uint16(port)), Val: stmt.Port(r.mapping.PortFor(uint16(port)))})
	}
	return elements
}

func queueRanges(batch *nftables.Conn, ranges []portRange) error {
	for _, r := range ranges {
		shift, err := queueShift(batch, r.shiftedPorts())
		if err != nil {
			return err
		}
		for _, one := range r.render(shift) {
			one.queue(batch, table, chain{name: rangesChain})
		}
	}
	return nil
}

// queueShift makes the map for shiftedPorts, or returns nil if there are none.
// The map has no name, so it ends with its rule and no other call ever reads it.
func queueShift(batch *nftables.Conn, elements []nftables.SetElement) (*nftables.Set, error) {
	if len(elements) == 0 {
		return nil, nil
	}
	ports := &nftables.Set{
		Table: table, Anonymous: true, Constant: true, IsMap: true, Size: uint32(len(elements)),
		KeyType: nftables.TypeInetService, DataType: nftables.TypeInetService,
	}
	err := batch.AddSet(ports, nil)
	// The kernel takes elements until a rule uses the map, which the library does not know.
	ports.Anonymous = false
	for some := range slices.Chunk(elements, elementsPerMessage) {
		err = errors.Join(err, batch.SetAddElements(ports, some))
	}
	return ports, err
}

// rangeHandles returns the handles of the rules in rangesChain, keyed by their comment.
func rangeHandles(rules []object) map[string][]uint64 {
	handles := map[string][]uint64{}
	for _, found := range rules {
		if found.At(unix.NFTA_RULE_CHAIN).Text() == rangesChain {
			comment := commentIn(found.At(unix.NFTA_RULE_USERDATA))
			handles[comment] = append(handles[comment], handleIn(found.At(unix.NFTA_RULE_HANDLE)))
		}
	}
	return handles
}

// handlesOf looks up the handles of the ranges' rules, because the kernel deletes a rule only by its handle.
func (t *Table) handlesOf(ranges []portRange) (handles []uint64, err error) {
	if len(ranges) == 0 {
		return nil, nil
	}
	rules, err := t.conn.dumpChain(Own, rangesChain)
	byComment := rangeHandles(rules)
	for _, r := range ranges {
		handles = append(handles, byComment[r.comment]...)
	}
	return handles, err
}

func queueRangeRemovals(batch *nftables.Conn, handles []uint64) (err error) {
	for _, handle := range handles {
		err = errors.Join(err,
			batch.DelRule(&nftables.Rule{Table: table, Chain: chain{name: rangesChain}.library(table), Handle: handle}))
	}
	return err
}
