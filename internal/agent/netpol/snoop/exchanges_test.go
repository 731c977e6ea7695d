package snoop

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

var client, resolver = netip.MustParseAddrPort("10.0.0.2:40000"), netip.MustParseAddrPort("10.96.0.10:53")

func address(n int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}) }

func giving(records ...dnsmessage.Resource) policytest.Zone {
	return func(string) []dnsmessage.Resource { return records }
}

// overUDP returns what is learned from a question and a response.
func overUDP(query, response []byte) (learned []string) {
	var x exchanges
	x.sent(packet{from: client, to: resolver, data: query})
	x.received(packet{from: resolver, to: client, data: response}, func(a answer) { learned = append(learned, fmt.Sprint(a)) })
	return learned
}

func TestWhatAnAnswerOpens(t *testing.T) {
	a, alias := policytest.AddressRecord, policytest.AliasRecord
	for what, c := range map[string]struct {
		records []dnsmessage.Resource
		want    *answer
	}{
		"a chain in reverse": {
			[]dnsmessage.Resource{a("C.test", address(1), 90), alias("b.TEST", "c.test", 20), alias("a.test", "B.test", 50)},
			&answer{[]string{"a.test", "b.test", "c.test"}, []netip.Addr{address(1)}, 20 * time.Second},
		},
		"records off the chain": {
			[]dnsmessage.Resource{a("x.test", address(2), 1), alias("y.test", "a.test", 1), a("a.test", address(1), 9), a("a.test.x", address(3), 1)},
			&answer{[]string{"a.test"}, []netip.Addr{address(1)}, 9 * time.Second},
		},
		"a TTL with its top bit": {
			[]dnsmessage.Resource{a("a.test", address(1), 1<<31)}, &answer{[]string{"a.test"}, []netip.Addr{address(1)}, 0},
		},
		"a loop":              {[]dnsmessage.Resource{alias("a.test", "b.test", 1), alias("b.test", "a.test", 1), a("b.test", address(1), 1)}, nil},
		"a blocked name":      {[]dnsmessage.Resource{a("a.test", netip.IPv4Unspecified(), 1)}, nil},
		"an unprintable name": {[]dnsmessage.Resource{alias("a.test", "b\x1b.test", 1), a("b\x1b.test", address(1), 1)}, nil},
	} {
		var want []string
		if c.want != nil {
			want = []string{fmt.Sprint(*c.want)}
		}
		query := policytest.Query("A.tEst", kernel.IPv4)
		expect.Equal(t, what, overUDP(query, giving(c.records...).Respond(query)), want)
	}
}

// scramble cuts a stream into segments that come out of order, repeat and overlap.
func scramble(dice *rand.Rand, start uint32, data []byte) (segments []segment) {
	longest := 1 + dice.IntN(1500)
	for at := 0; at < len(data); {
		end := min(len(data), at+1+dice.IntN(longest))
		segments = append(segments, segment{start + uint32(at), data[at:end]})
		if from := dice.IntN(end); dice.IntN(4) == 0 {
			segments = append(segments, segment{start + uint32(from), data[from:min(len(data), from+1+dice.IntN(longest))]})
		}
		at = end
	}
	for i := range segments {
		other := min(len(segments)-1, i+dice.IntN(8))
		segments[i], segments[other] = segments[other], segments[i]
	}
	return segments
}

func connect(x *exchanges, from netip.AddrPort, own, other uint32) {
	x.sent(packet{from: from, to: resolver, tcp: true, flags: flagSYN, sequence: own - 1})
	x.received(packet{from: resolver, to: from, tcp: true, flags: flagSYN | flagACK, sequence: other - 1, acknowledged: own}, nil)
}

// Each answer must be learned by the very segment after which the pod could read it.
func TestAnswersOverTCPAreLearnedAsSoonAsTheyAreWhole(t *testing.T) {
	for seed := range uint64(200) {
		dice := rand.New(rand.NewPCG(seed, 0))
		var questions, answers []byte
		var want []string
		var ends []int
		for i := range 1 + dice.IntN(5) {
			name := fmt.Sprint("name", i, ".test")
			var records []dnsmessage.Resource
			for n := range 1 + dice.IntN(200) {
				records = append(records, policytest.AddressRecord(name, address(n), 30))
			}
			query := policytest.Query(name, kernel.IPv4)
			questions = append(questions, policytest.Framed(query)...)
			answers = append(answers, policytest.Framed(giving(records...).Respond(query))...)
			want, ends = append(want, fmt.Sprint(name, len(records))), append(ends, len(answers))
		}
		// The sequence numbers wrap around.
		var x exchanges
		own, other := -dice.Uint32N(100), -dice.Uint32N(5000)
		connect(&x, client, own, other)
		for _, one := range scramble(dice, own, questions) {
			x.sent(packet{from: client, to: resolver, tcp: true, sequence: one.sequence, data: one.data})
		}
		got, arrived, readable := []string{}, make([]bool, len(answers)+1), 0
		for _, one := range scramble(dice, other, answers) {
			kept := x.received(packet{from: resolver, to: client, tcp: true, sequence: one.sequence, data: one.data},
				func(a answer) { got = append(got, fmt.Sprint(a.names[0], len(a.addresses))) })
			for i := range one.data {
				arrived[int(one.sequence-other)+i] = true
			}
			for arrived[readable] {
				readable++
			}
			if whole, _ := slices.BinarySearch(ends, readable+1); !kept || !slices.Equal(got, want[:whole]) {
				t.Fatalf("seed %d: with %d bytes readable, %q is learned, want %q; kept = %t", seed, readable, got, want[:whole], kept)
			}
		}
		x.received(packet{from: resolver, to: client, tcp: true, flags: flagFIN, sequence: other + uint32(len(answers))}, nil)
		if len(got) != len(want) || x.bytes != 0 || len(x.connections)+len(x.asked) != 0 {
			t.Fatalf("seed %d: %q is learned, and %+v is left", seed, got, x)
		}
	}
}

func TestAConnectionWhoseStartWasMissedOpensNothing(t *testing.T) {
	var x exchanges
	query := policytest.Query("a.test", kernel.IPv4)
	x.sent(packet{from: client, to: resolver, tcp: true, flags: flagSYN})
	x.sent(packet{from: client, to: resolver, tcp: true, flags: flagACK, sequence: 1, data: policytest.Framed(query)})
	response := policytest.Framed(giving(policytest.AddressRecord("a.test", address(1), 1)).Respond(query))
	if !x.received(packet{from: resolver, to: client, tcp: true, data: response}, func(a answer) { t.Errorf("%v is learned", a) }) {
		t.Error("the segment is dropped")
	}
}

func TestAGapThatWillNotCloseStallsNothing(t *testing.T) {
	var x exchanges
	connect(&x, client, 0, 0)
	x.sent(packet{from: client, to: resolver, tcp: true, flags: flagACK, acknowledged: 100})
	for i := range uint32(200) {
		if !x.received(packet{from: resolver, to: client, tcp: true, sequence: 100 + 1000*i, data: make([]byte, 1000)}, nil) {
			t.Fatalf("segment %d is dropped", i)
		}
	}
}

func TestAPodsQuestionsTakeBoundedMemory(t *testing.T) {
	var x exchanges
	dropped := false
	for i := range 3 * maxQuestions {
		from := netip.AddrPortFrom(client.Addr(), uint16(i/6))
		x.sent(packet{from: from, to: resolver, data: policytest.Query("a.test", kernel.IPv4)})
		if i%6 == 0 {
			connect(&x, from, 1, 1)
		}
		kept := x.sent(packet{from: from, to: resolver, tcp: true, sequence: uint32(100 + i), data: make([]byte, 1+i/6%100/99*30000)})
		if dropped = dropped || !kept; x.bytes > maxConnectionBytes || len(x.asked)+len(x.earlier) > 2*maxQuestions {
			t.Fatalf("after %d, there are %d bytes and %d questions", i, x.bytes, len(x.asked)+len(x.earlier))
		}
	}
	expect.Equal(t, "whether a segment was dropped for lack of room", dropped, true)
}

func FuzzPackets(f *testing.F) {
	query := policytest.Query("a.test", kernel.IPv4)
	response := giving(policytest.AliasRecord("a.test", "b.test", 5), policytest.AddressRecord("b.test", address(1), 5)).Respond(query)
	for size := range len(response) + 1 {
		f.Add(response[:size])
	}
	f.Add(slices.Concat([]byte{0x45, 9: 17, 27: 0}, response))
	f.Add(slices.Concat([]byte{0x60, 40: 6, 60: 5 << 4, 67: 0}, policytest.Framed(response)))
	f.Fuzz(func(t *testing.T, raw []byte) {
		check := func(a answer) {
			if a.names[0] != "a.test" || len(a.names) > 1+maxChain || a.ttl < 0 ||
				slices.ContainsFunc(a.names, func(name string) bool { return name == "" || name != strings.ToLower(name) }) {
				t.Fatalf("%+v is learned", a)
			}
		}
		var x exchanges
		connect(&x, client, 0, 0)
		x.sent(packet{from: client, to: resolver, data: query})
		x.sent(packet{from: client, to: resolver, tcp: true, data: policytest.Framed(query)})
		x.received(packet{from: resolver, to: client, data: raw}, check)
		if p, ok := parsePacket(raw); ok {
			p.from, p.to = resolver, client
			x.received(p, check)
		}
	})
}
