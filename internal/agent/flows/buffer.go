package flows

import (
	"container/list"
	"net/netip"
	"reflect"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/ipproto"
)

// These bound the buffer's memory, at about 7 MB.
const (
	maxTotals = 5000
	maxEvents = 8192
	maxOpen   = 32768
)

// key is what the connections of one total have in common before anybody has named their ends.
type key struct {
	client          netip.Addr
	server, dialled netip.AddrPort
	protocol        ipproto.Name
	icmp            [2]uint8
	// denial tells the totals of the drop log apart from those of conntrack, and from each other.
	network, denial string
}

// total sums the connections of one key, for as long as their pods and their verdict stay the same.
type total struct {
	key    key
	serial uint32
	// described never changes. checked is when it was last found to be right.
	described            agentapi.FlowRecord
	checked, first, last time.Time
	connections          uint64
	// sent and received are the bytes of the connections that have ended.
	sent, received uint64
	// deniedPorts has the latest source ports, since a client repeats a packet that is denied.
	deniedPorts [8]uint16
	place       *list.Element
}

// event is the start or the end of one connection.
type event struct {
	time           time.Time
	total          uint32
	sourcePort     uint16
	ended          bool
	sent, received uint64
}

// buffer has the totals that were seen most recently, and the latest events. It is not safe for concurrent use.
type buffer struct {
	// since is the time from which no total has been evicted.
	since   time.Time
	latest  map[key]*total
	totals  map[uint32]*total
	byUse   list.List
	serials uint32
	// open has the total of each conntrack entry, since its addresses can be other pods' by the time that it ends.
	open   map[uint32]uint32
	events []event
	// cursor is the number of the next event. It starts from the clock, so that it keeps rising when the agent restarts.
	cursor, firstCursor uint64
}

func newBuffer(now time.Time) *buffer {
	start := uint64(now.UnixMicro())
	return &buffer{
		since: now, latest: map[key]*total{}, totals: map[uint32]*total{}, open: map[uint32]uint32{},
		events: make([]event, maxEvents), cursor: start, firstCursor: start,
	}
}

// totalFor returns the key's total, or a new one if the description differs from the last.
func (b *buffer) totalFor(k key, described agentapi.FlowRecord, now time.Time) *total {
	t := b.latest[k]
	if t == nil || !reflect.DeepEqual(t.described, described) {
		if len(b.totals) == maxTotals {
			b.evict()
		}
		b.serials++
		t = &total{key: k, serial: b.serials, described: described, first: now, last: now}
		t.place = b.byUse.PushFront(t)
		b.latest[k], b.totals[t.serial] = t, t
	}
	t.checked = now
	return t
}

// hasRoomAfter reports whether a new total would leave all those that were seen after a time.
func (b *buffer) hasRoomAfter(limit time.Time) bool {
	return len(b.totals) < maxTotals || b.byUse.Back().Value.(*total).last.Before(limit)
}

func (b *buffer) evict() {
	oldest := b.byUse.Remove(b.byUse.Back()).(*total)
	if delete(b.totals, oldest.serial); b.latest[oldest.key] == oldest {
		delete(b.latest, oldest.key)
	}
	if oldest.last.After(b.since) {
		b.since = oldest.last
	}
}

func (b *buffer) touch(t *total, now time.Time) {
	t.last = now
	b.byUse.MoveToFront(t.place)
}

// lingerTime is how long conntrack keeps an entry after its connection has closed.
const lingerTime = 2 * time.Minute

// touchClosed is for a connection that has closed by now. It may have started long ago, and been in use ever since.
func (b *buffer) touchClosed(t *total, now time.Time) {
	if closed := now.Add(-lingerTime); closed.After(t.last) {
		b.touch(t, closed)
	}
}

func (b *buffer) addEvent(e event) {
	b.events[b.cursor%maxEvents] = e
	b.cursor++
}

func (b *buffer) start(t *total, sourcePort uint16, now time.Time) {
	t.connections++
	b.touch(t, now)
	b.addEvent(event{time: now, total: t.serial, sourcePort: sourcePort})
}

// track notes the total of a conntrack entry. Beyond the limit, entries are found by their keys.
func (b *buffer) track(id uint32, t *total) {
	if len(b.open) == maxOpen {
		clear(b.open)
	}
	b.open[id] = t.serial
}

// totalOf returns the total of a conntrack entry, or nil.
func (b *buffer) totalOf(id uint32, k key) *total {
	if t := b.totals[b.open[id]]; t != nil && t.key == k {
		return t
	}
	return b.latest[k]
}

// eventsAfter returns the records of the events from a cursor on, and how many of those the buffer no longer has.
func (b *buffer) eventsAfter(cursor uint64) (records []agentapi.FlowRecord, lost uint64) {
	cursor = min(max(cursor, b.firstCursor), b.cursor)
	if behind := b.cursor - cursor; behind > maxEvents {
		lost, cursor = behind-maxEvents, b.cursor-maxEvents
	}
	for ; cursor < b.cursor; cursor++ {
		e := b.events[cursor%maxEvents]
		t := b.totals[e.total]
		if t == nil {
			lost++
			continue
		}
		record := t.described
		record.Time, record.Event, record.SourcePort, record.Sent, record.Received = e.time.UTC(), "start", e.sourcePort, e.sent, e.received
		if e.ended {
			record.Event = "end"
		}
		records = append(records, record)
	}
	return records, lost
}

func (t *total) record() agentapi.FlowRecord {
	record := t.described
	record.First, record.Time = t.first.UTC(), t.last.UTC()
	record.Connections, record.Sent, record.Received = max(t.connections, 1), t.sent, t.received
	return record
}
