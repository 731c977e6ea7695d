package ipam

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cni"
)

// A block, written and read again after each step, agrees with a map of owners and a queue of free addresses.
func TestBlockFollowsItsModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cidr := netip.MustParsePrefix(rapid.SampledFrom([]string{"10.0.1.248/29", "10.0.0.7/32", "fd00::1:1f8/125"}).Draw(t, "cidr"))
		now, cooldown := time.Unix(1800000000, 0), rapid.SampledFrom([]time.Duration{0, time.Minute}).Draw(t, "cooldown")
		stored := newBlock(cidr, "a", now)
		b, owners, cooling := &stored.spec, map[netip.Addr]string{}, map[netip.Addr]bool{}
		var addresses []netip.Addr
		for addr := cidr.Addr(); cidr.Contains(addr); addr = addr.Next() {
			addresses = append(addresses, addr)
		}
		queue := slices.Clone(addresses)
		t.Repeat(map[string]func(*rapid.T){
			"assign": func(t *rapid.T) {
				addr, handle := rapid.SampledFrom(addresses).Draw(t, "addr"), rapid.SampledFrom([]string{"x", "y"}).Draw(t, "handle")
				b.assign(addr, owner{Handle: handle})
				owners[addr], queue = handle, slices.DeleteFunc(queue, func(free netip.Addr) bool { return free == addr })
				delete(cooling, addr)
			},
			"release": func(t *rapid.T) {
				if addr := rapid.SampledFrom(addresses).Draw(t, "addr"); owners[addr] != "" {
					b.release(addr, now, cooldown)
					if delete(owners, addr); cooldown > 0 {
						cooling[addr] = true
					} else {
						queue = append(queue, addr)
					}
				}
			},
			"wait": func(*rapid.T) {
				now = now.Add(time.Minute)
				queue = append(queue, slices.SortedFunc(maps.Keys(cooling), netip.Addr.Compare)...)
				clear(cooling)
			},
			"": func(t *rapid.T) {
				b.endCooldowns(now, cooldown)
				var read object[block]
				if err := errors.Join(read.UnmarshalJSON(cni.JSON(stored)), read.spec.validate()); err != nil {
					t.Fatal(err)
				}
				*stored = read
				got := map[netip.Addr]string{}
				for addr, o := range b.owners() {
					got[addr] = o.Handle
				}
				var free []netip.Addr
				b.next(func(addr netip.Addr) bool { free = append(free, addr); return true })
				taken := len(owners) + len(cooling)
				if !maps.Equal(got, owners) || !slices.Equal(free, queue) || len(b.Unallocated) != len(queue) ||
					len(b.Attributes) != taken || len(b.SequenceOf) != taken || b.empty() != (taken == 0) {
					t.Fatalf("want the owners %v and the queue %v, got %s", owners, queue, cni.JSON(stored))
				}
			},
		})
	})
}

var errOutage = errors.New("the server is away")

// Three nodes share a small pool. Their views lag, their agents restart, their requests fail before or after they take
// effect, and one node's work comes between any two requests of another. No address is ever given twice, and at the end
// nothing is left.
func TestNodesShareAPool(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		w.config.IPCooldownSeconds = rapid.SampledFrom([]int{0, 0, 60}).Draw(t, "cooldown")
		w.set("ippools", "small", `{"cidr": "10.0.0.0/29", "blockSize": 31}`)
		for i := range 3 {
			w.join(fmt.Sprint("node", i), nil)
		}
		containers, busy := map[*node][]*container{}, map[*node]bool{}
		step := func() {
			n := rapid.SampledFrom(slices.DeleteFunc(slices.Clone(w.nodes), func(n *node) bool { return busy[n] })).Draw(t, "node")
			busy[n] = true
			defer delete(busy, n)
			switch action := rapid.IntRange(0, 11).Draw(t, "action"); {
			case action < 5:
				request := agentapi.AssignRequest{}
				if action == 4 {
					request = fixed(fmt.Sprint("10.0.0.", rapid.IntRange(0, 7).Draw(t, "address")))
				}
				if c, err := n.try(request); err == nil || c.del() != nil {
					containers[n] = append(containers[n], c)
				}
			case action < 8 && len(containers[n]) > 0:
				if c := containers[n][0]; action == 7 && len(c.addresses) > 0 && n.Routes(c.addresses[0]) {
					c.vanish()
				} else if c.del() != nil {
					return
				}
				containers[n] = containers[n][1:]
			case action == 8:
				_ = n.refresh().Repair(t.Context())
			case action == 9:
				n.restart()
			default:
				w.now = w.now.Add(grace)
				_ = n.Reclaim(t.Context())
			}
		}
		w.intercept = func(_, _ string, do func() error) error {
			switch rapid.IntRange(0, 40).Draw(t, "mishap") {
			case 17:
				return errOutage
			case 23:
				_ = do()
				return errOutage
			case 11, 13, 19, 29:
				if len(busy) < len(w.nodes) {
					step()
				}
			}
			return do()
		}
		for range 40 {
			step()
			w.requireRunningListed()
		}

		w.intercept = nil
		for _, n := range w.nodes {
			for _, c := range containers[n] {
				w.require(c.del())
			}
		}
		w.pass(grace, w.nodes...)
		w.requireIndexes()
		if left := w.list(calico.Path("ipamhandles", "")); len(left) > 0 {
			t.Fatalf("left are %s", w.describe())
		}
	})
}

// requireRunningListed requires that every running container has its addresses in a block, and a handle that leads there.
func (w *world) requireRunningListed() {
	listed := map[netip.Addr]string{}
	handles := all[*object[handle]](w, calico.Path("ipamhandles", ""))
	for _, b := range w.blocks() {
		for addr, o := range b.spec.owners() {
			if slices.ContainsFunc(handles, func(h *object[handle]) bool {
				return h.spec.ID == o.Handle && h.spec.Blocks[b.spec.CIDR] > 0
			}) {
				listed[addr] = o.Handle
			}
		}
	}
	for _, n := range w.nodes {
		for addr, c := range n.running {
			if listed[addr] != c.key.Handle() {
				w.Fatalf("%s has %s, and the cluster has %s", c.key.Handle(), addr, w.describe())
			}
		}
	}
}

func TestUnclaimedYieldsEveryFreeBlockOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pool := calico.Pool{CIDR: netip.MustParsePrefix("255.255.255.0/24"), BlockSize: rapid.IntRange(24, 30).Draw(t, "size")}
		ranges := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) netip.Prefix {
			addr := netip.AddrFrom4([4]byte{255, 255, 255, rapid.Byte().Draw(t, "at")})
			return netip.PrefixFrom(addr, rapid.IntRange(25, 32).Draw(t, "bits")).Masked()
		}), 0, 6)
		taken, reserved := kernel.Aggregate(ranges.Draw(t, "taken")), kernel.Aggregate(ranges.Draw(t, "reserved"))
		var want []netip.Prefix
		for at := pool.CIDR.Addr(); at.IsValid(); at = kernel.LastOf(netip.PrefixFrom(at, pool.BlockSize)).Next() {
			cidr := netip.PrefixFrom(at, pool.BlockSize)
			if !slices.ContainsFunc(taken, cidr.Overlaps) && !kernel.Covers(reserved, cidr) {
				want = append(want, cidr)
			}
		}
		got := slices.SortedFunc(unclaimed(pool, rapid.String().Draw(t, "node"), taken, reserved), netip.Prefix.Compare)
		if !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}
