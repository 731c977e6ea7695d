package snoop

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// newSnooper has one pod and no sockets, so its pairs reach no kernel.
func newSnooper(t *testing.T, dir string) (*Snooper, *pod) {
	s, own := &Snooper{Dir: dir, MinTTL: time.Minute, Wake: func() {}}, client.Addr()
	sets := nft.Domains{Numbers: map[string]uint16{"*.ok.test": 1}, Owners: map[netip.Addr]string{own: "pod"}, Snooped: []netip.Addr{own}}
	if err := s.Load(sets, new(ruleset.Change), func(ruleset.Change) error { return nil }); err != nil {
		t.Fatal(err)
	}
	return s, s.at[own]
}

func answerFor(name string, n int, ttl time.Duration) answer {
	return answer{[]string{name}, []netip.Addr{address(n)}, ttl}
}

func TestHowLongAnAnswerLasts(t *testing.T) {
	s, p := newSnooper(t, t.TempDir())
	start := time.Now()
	for n, ttl := range []time.Duration{0, time.Hour, 1000 * time.Hour} {
		s.learn(p, answerFor("a.ok.test", n, ttl), start)
	}
	s.learn(p, answerFor("a.ok.test", 1, 0), start.Add(time.Second))
	for n, lasts := range []time.Duration{time.Minute, time.Hour, MaxTTL} {
		s.sweep(p, start.Add(lasts), false)
		expect.Equal(t, fmt.Sprint("the addresses after ", lasts), len(s.Addresses(client.Addr(), "a.ok.test")), 3-n)
		s.sweep(p, start.Add(lasts+time.Second), false)
		expect.Equal(t, "those a second later", len(s.Addresses(client.Addr(), "a.ok.test")), 2-n)
	}
}

func connectedTo(numbers ...int) func(func(client, server netip.Addr)) error {
	return func(visit func(client, server netip.Addr)) error {
		for _, n := range numbers {
			visit(client.Addr(), address(n))
		}
		return nil
	}
}

func TestAnExpiredEntryStaysWhileAConnectionUsesIt(t *testing.T) {
	s, p := newSnooper(t, t.TempDir())
	now := time.Now()
	s.learn(p, answerFor("a.ok.test", 0, 0), now)
	s.learn(p, answerFor("a.ok.test", 1, 0), now)
	s.sweep(p, now.Add(time.Hour), false)
	// Conntrack is not read before anything is due.
	expect.Equal(t, "the error", s.Forget(now.Add(time.Hour), nil), nil)
	expect.Equal(t, "the error", s.Forget(now.Add(2*time.Hour), connectedTo(1)), nil)
	expect.Equal(t, "the entries", [2]int{len(s.Lookups(client.Addr(), address(0))), len(s.Lookups(client.Addr(), address(1)))}, [2]int{0, 1})
	expect.Equal(t, "the error", s.Forget(now.Add(3*time.Hour), connectedTo()), nil)
	expect.Equal(t, "the entries once the connection has ended", s.Stats().Entries, 0)
}

func TestTheOrderOfEviction(t *testing.T) {
	s, p := newSnooper(t, t.TempDir())
	now := time.Now()
	// The later an entry comes here, the sooner it must go.
	const inUse, live, expired, unnamed, quarter = 0, 1, 2, 3, MaxEntries / 4
	for n := range MaxEntries {
		now = now.Add(time.Millisecond)
		name, ttl := map[bool]string{true: "other.test", false: "a.ok.test"}[n/quarter == unnamed], time.Hour
		if n/quarter == expired || n/quarter == inUse {
			ttl = 0
		}
		s.learn(p, answerFor(name, n, ttl), now)
	}
	now = now.Add(2 * time.Minute)
	s.sweep(p, now, false)
	expect.Equal(t, "the error", s.Forget(now, connectedTo(0, quarter-1)), nil)
	left := func(class int) bool { return len(s.Lookups(client.Addr(), address(class*quarter+quarter-1))) > 0 }
	var order []int
	for n := MaxEntries; n < 3*MaxEntries; n++ {
		s.learn(p, answerFor("b.ok.test", n, time.Hour), now.Add(time.Duration(n)))
		for class := range 4 {
			if !left(class) && !slices.Contains(order, class) {
				order = append(order, class)
			}
		}
		if p.cache.size > MaxEntries {
			t.Fatalf("the pod has %d entries", p.cache.size)
		}
	}
	expect.Equal(t, "the order", order, []int{unnamed, expired, live})
}

func (c *cache) String() string {
	var lines []string
	for e := range c.all() {
		lines = append(lines, fmt.Sprint(e.name, e.addr, e.expired, !e.expired && e.ttl > time.Hour))
	}
	return strings.Join(slices.Sorted(slices.Values(lines)), "\n")
}

func TestTheNextAgentHasTheSameEntries(t *testing.T) {
	dice, dir, now := rand.New(rand.NewPCG(1, 0)), t.TempDir(), time.Now()
	s, p := newSnooper(t, dir)
	for round := range 12 {
		for range 30 {
			a := answerFor(fmt.Sprint(dice.IntN(3), []string{".ok.test", ".test"}[dice.IntN(2)]), 0, time.Duration(dice.IntN(2))*2*time.Hour)
			for range dice.IntN(200) {
				a.addresses = append(a.addresses, address(dice.IntN(2000)))
			}
			now = now.Add(10 * time.Second)
			s.learn(p, a, now)
			s.sweep(p, now, false)
		}
		if round == 3 {
			expect.Equal(t, "the error", os.RemoveAll(dir), nil)
			expect.Equal(t, "the error", s.Forget(now, connectedTo()), nil)
		}
		if _, next := newSnooper(t, dir); next.cache.String() != p.cache.String() || s.fileErr != nil {
			t.Fatalf("round %d: %d entries have become %d (%v)", round, p.cache.size, next.cache.size, s.fileErr)
		}
	}
}

func TestTheNextAgentStillNamesAnExpiredAddress(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	s, p := newSnooper(t, dir)
	s.learn(p, answerFor("a.ok.test", 0, 0), now)
	s.sweep(p, now.Add(time.Hour), false)
	next, _ := newSnooper(t, dir)
	expect.Equal(t, "the error", next.Forget(now.Add(keepExpired/2), connectedTo()), nil)
	expect.Equal(t, "the entries", next.Stats().Entries, 1)
}
