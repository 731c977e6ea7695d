package nft

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// networkSet is one family's part of the pod network, or of its nodes' addresses. Its elements are not model items, since there can be thousands, and a
// call that checks the table must not read them.
type networkSet struct {
	*set
	ranges []netip.Prefix
}

const networkSetPrefix = "pod_network"

// ownSetOf returns the name of the set of Cleat's whose elements an event is about, if any.
func ownSetOf(event kernel.Event) string {
	id, found := TableOf(event)
	if kind := event.Type & 0xff; !found || kind != unix.NFT_MSG_NEWSETELEM && kind != unix.NFT_MSG_DELSETELEM {
		return ""
	}
	if name := kernel.Attributes(event.Data[4:]).At(unix.NFTA_SET_ELEM_LIST_SET).Text(); (ownObjects{id: id}).has(name) {
		return name
	}
	return ""
}

// ChangesElements reports whether an event is about the elements of one of Cleat's sets.
func ChangesElements(event kernel.Event) bool { return ownSetOf(event) != "" }

// ChangesRanges reports whether an event is about the elements of the pod network's sets.
func ChangesRanges(event kernel.Event) bool {
	return strings.Contains(strings.ToLower(ownSetOf(event)), networkSetPrefix)
}

func networkSetName(slot ledger.Slot, family kernel.Family) string {
	return slot.Mark(networkSetPrefix+kernel.Pick(family, "4", "6"), "_")
}

func newNetworkSet(node ledger.Node, family kernel.Family) networkSet {
	return rangeSet(networkSetName(node.Slot, family), node.Networks, family)
}

func newSenderSet(node ledger.Node, family kernel.Family) networkSet {
	return rangeSet(node.Slot.Mark(networkSetPrefix+"_nodes"+kernel.Pick(family, "4", "6"), "_"), node.TunnelSenders, family)
}

func rangeSet(name string, ranges []netip.Prefix, family kernel.Family) networkSet {
	key := []nftables.SetDatatype{kernel.Pick(family, nftables.TypeIPAddr, nftables.TypeIP6Addr)}
	return networkSet{&set{name: name, key: key, intervals: true}, kernel.OfFamily(ranges, family)}
}

// interval ends before end. One that reaches the last address has the zero Addr there.
type interval struct{ start, end netip.Addr }

func (n networkSet) intervals() []interval {
	all := make([]interval, len(n.ranges))
	for i, prefix := range n.ranges {
		all[i] = interval{prefix.Addr(), kernel.LastOf(prefix).Next()}
	}
	return all
}

func (n networkSet) queue(in *nftables.Table, write func(*nftables.Set, []nftables.SetElement) error, intervals []interval) error {
	for some := range slices.Chunk(intervals, elementsPerMessage/2) {
		var elements []nftables.SetElement
		for _, one := range some {
			if elements = append(elements, nftables.SetElement{Key: one.start.AsSlice()}); one.end.IsValid() {
				elements = append(elements, nftables.SetElement{Key: one.end.AsSlice(), IntervalEnd: true})
			}
		}
		if err := write(n.library(in), elements); err != nil {
			return err
		}
	}
	return nil
}

// bound is an element of a set. In a set of intervals, it starts one or is the first value after one.
type bound struct {
	key  []byte
	ends bool
}

// boundsOf lists a set in order.
func (c *Conn) boundsOf(id TableID, set string) (bounds []bound, _ error) {
	runs, err := c.dumpElements(id, set)
	for _, run := range runs {
		for _, found := range run.At(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			bounds = append(bounds, bound{
				found.At(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE),
				found.At(unix.NFTA_SET_ELEM_FLAGS).Number()&unix.NFT_SET_ELEM_INTERVAL_END != 0,
			})
		}
	}
	// Where two intervals meet, the end of the first comes before the start of the second.
	rank := map[bool]int{false: 1}
	slices.SortFunc(bounds, func(a, b bound) int { return cmp.Or(bytes.Compare(a.key, b.key), rank[a.ends]-rank[b.ends]) })
	return bounds, err
}

func (p ownObjects) readIntervals(name string) (all []interval, err error) {
	bounds, err := p.conn.boundsOf(p.id, name)
	for _, b := range bounds {
		addr, _ := netip.AddrFromSlice(b.key)
		if !b.ends {
			all = append(all, interval{start: addr})
		} else if len(all) > 0 {
			all[len(all)-1].end = addr
		}
	}
	return all, err
}

// Fill implements model.SetBackend.
func (p ownObjects) Fill(items, known []model.Item) (changes int, err error) {
	in, before := p.id.library(), model.Only[networkSet](known)
	for _, n := range model.Only[networkSet](items) {
		var have []interval
		if i := slices.IndexFunc(before, func(other networkSet) bool { return other.name == n.name }); i >= 0 {
			have = before[i].intervals()
		} else if have, err = p.readIntervals(n.name); err != nil {
			return changes, err
		}
		add, remove := kernel.Difference(have, n.intervals())
		if len(add)+len(remove) == 0 {
			continue
		}
		err = p.conn.Commit(func(batch *nftables.Conn) error {
			return errors.Join(n.queue(in, batch.SetDeleteElements, remove), n.queue(in, batch.SetAddElements, add))
		})
		if err != nil {
			// Some kernels refuse an interval that overlaps one which the same transaction deletes.
			err = p.conn.Commit(func(batch *nftables.Conn) error {
				batch.FlushSet(n.library(in))
				return n.queue(in, batch.SetAddElements, n.intervals())
			})
		}
		if err != nil {
			return changes, fmt.Errorf("write the set %s of nftables table %s: %w", n.name, p.id, err)
		}
		changes += len(add) + len(remove)
	}
	return changes, nil
}
