package flows

import (
	"net/netip"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/ipproto"
	"github.com/cleatnet/cleat/internal/host/conntrack"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

var client = netip.MustParseAddr("10.0.0.1")

// newRecorder names the client by what pod points to.
func newRecorder(pod *string, start time.Time) *recorder {
	return &recorder{buffer: newBuffer(start), budget: 1 << 20, describe: func(r *agentapi.FlowRecord) bool {
		r.From.Pod = *pod
		return true
	}}
}

func report(id uint32, port uint16) conntrack.Report {
	server := netip.AddrPortFrom(netip.MustParseAddr("10.0.0.2"), port)
	return conntrack.Report{ID: id, Entry: conntrack.Entry{
		Protocol: ipproto.TCP, Client: netip.AddrPortFrom(client, uint16(id)), Dialled: server, Server: server,
	}}
}

func totals(t *testing.T, r *recorder, present ...conntrack.Report) []agentapi.FlowRecord {
	t.Helper()
	records, err := r.list(func(visit func(conntrack.Report)) error {
		for _, one := range present {
			visit(one)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return records
}

func TestBytesStayWithThePodThatHadTheAddress(t *testing.T) {
	pod, start := "shop/first", time.Now()
	r := newRecorder(&pod, start)
	r.addReport(report(1, 80), start)
	pod = "shop/second"
	r.addReport(report(2, 80), start.Add(time.Minute))
	ended, open := report(1, 80), report(2, 80)
	ended.Ended, ended.Sent, open.Open, open.Sent = true, 100, true, 7
	r.addReport(ended, start.Add(2*time.Minute))
	for range 2 {
		got := totals(t, r, open)
		expect.Equal(t, "the totals", []any{got[0].From.Pod, got[0].Sent, got[0].Open, got[1].From.Pod, got[1].Sent, got[1].Open},
			[]any{"shop/first", uint64(100), uint64(0), "shop/second", uint64(7), uint64(1)})
	}
}

func TestTheBufferIsBoundedAndSaysWhatItHasLost(t *testing.T) {
	pod, start := "shop/web", time.Now()
	r := newRecorder(&pod, start)
	cursor := r.cursor
	const flood = 2 * maxOpen
	r.addReport(report(1, 1), start)
	for id := range uint32(flood) {
		r.addReport(report(id+2, 2), start.Add(time.Second))
	}
	expect.Equal(t, "totals beside a busy pair", len(totals(t, r)), 2)
	expect.Equal(t, "complete since the start", r.since.Equal(start), true)
	events, lost := r.eventsAfter(cursor)
	expect.Equal(t, "events, kept and lost", [2]int{len(events), int(lost)}, [2]int{maxEvents, flood + 1 - maxEvents})

	for port := range uint16(maxTotals) {
		r.addReport(report(flood+2+uint32(port), port+3), start.Add(time.Hour))
	}
	expect.Equal(t, "sizes", [3]int{len(r.totals), len(r.latest), r.byUse.Len()}, [3]int{maxTotals, maxTotals, maxTotals})
	expect.Equal(t, "open entries within their limit", len(r.open) <= maxOpen, true)
	expect.Equal(t, "complete since the last eviction", r.since.Equal(start.Add(time.Second)), true)

	open := report(1, 60000)
	open.Open = true
	expect.Equal(t, "the oldest total after a listing", totals(t, r, open)[0].Port, uint16(3))
	expect.Equal(t, "complete despite the open connection", r.since.Equal(start.Add(time.Second)), false)

	r.budget = 0
	r.addReport(report(1, 60000), start.Add(time.Hour))
	expect.Equal(t, "connections that there was no time for", r.skipped, uint64(1))
}

func TestARepeatedPacketIsOneDeniedConnection(t *testing.T) {
	pod, start := "shop/web", time.Now()
	r := newRecorder(&pod, start)
	for _, port := range []uint16{1000, 1001, 1000, 1001, 1000} {
		r.addDrop(agentapi.Drop{Time: start, Reason: "egress", Flow: agentapi.Flow{Protocol: ipproto.TCP, Port: 80, SourcePort: port}})
	}
	r.addDrop(agentapi.Drop{Time: start, Reason: "egress", Trial: true})
	got := totals(t, r)
	expect.Equal(t, "the total", []any{len(got), got[0].Allowed, got[0].Connections}, []any{1, false, uint64(2)})
}

func TestALongConnectionIsSeenUntilItCloses(t *testing.T) {
	pod, start := "shop/web", time.Now().Add(-time.Hour)
	r := newRecorder(&pod, start)
	ended, closing := report(1, 80), report(2, 81)
	r.addReport(ended, start)
	r.addReport(closing, start)
	ended.Ended = true
	r.addReport(ended, time.Now())
	for _, got := range totals(t, r, closing) {
		expect.Equal(t, "seen within five minutes", agentapi.FlowFilter{Within: 5 * time.Minute}.Matches(&got), true)
	}
}
