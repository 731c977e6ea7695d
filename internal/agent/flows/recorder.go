package flows

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/ipproto"
	"github.com/cleatnet/cleat/internal/host/conntrack"
)

const (
	// descriptionLifetime is how long new connections take the pods and the verdict of an earlier one.
	descriptionLifetime = 500 * time.Millisecond
	// retransmissionTime covers a client's attempts to start one connection.
	retransmissionTime = 2 * time.Minute
)

// recorder turns conntrack's reports and denied packets into the buffer's totals.
type recorder struct {
	// describe names a record's ends and its verdict, and reports whether either end is a pod on this node.
	describe func(*agentapi.FlowRecord) (here bool)

	// mu guards the rest.
	mu sync.Mutex
	*buffer
	allowed, denied uint64
	// overflowed counts the events that the kernel could not queue, and skipped those that there was no time to describe.
	overflowed, skipped uint64
	// budget is how many more records may be described in this round.
	budget int
}

func keyOf(entry conntrack.Entry) key {
	k := key{client: entry.Client.Addr(), server: entry.Server, protocol: entry.Protocol, icmp: [2]uint8{entry.ICMPType, entry.ICMPCode}}
	if entry.Dialled != entry.Server {
		k.dialled = entry.Dialled
	}
	if k.protocol == "1" || k.protocol == "58" {
		k.protocol = ipproto.ICMP
	}
	return k
}

// totalAt returns the total of a connection that conntrack has. It is nil if that is no pod's, or if the budget is spent.
func (r *recorder) totalAt(k key, sourcePort uint16, now time.Time) *total {
	if t := r.latest[k]; t != nil && (now.Sub(t.checked) < descriptionLifetime || r.budget <= 0) {
		return t
	} else if r.budget <= 0 {
		r.skipped++
		return nil
	}
	record, here := r.describeKey(k, sourcePort)
	if !here {
		return nil
	}
	r.budget--
	return r.totalFor(k, record, now)
}

func (r *recorder) describeKey(k key, sourcePort uint16) (record agentapi.FlowRecord, here bool) {
	record = agentapi.FlowRecord{Allowed: true, Dialled: k.dialled, Flow: agentapi.Flow{
		From: agentapi.End{Address: k.client}, To: agentapi.End{Address: k.server.Addr()},
		Protocol: k.protocol, Port: k.server.Port(), SourcePort: sourcePort, ICMPType: k.icmp[0], ICMPCode: k.icmp[1],
	}}
	here = r.describe(&record)
	record.SourcePort = 0
	return record, here
}

// addReport takes one of conntrack's events. The caller holds the lock.
func (r *recorder) addReport(report conntrack.Report, now time.Time) {
	k := keyOf(report.Entry)
	if !report.Ended {
		if t := r.totalAt(k, report.Client.Port(), now); t != nil {
			r.track(report.ID, t)
			if r.start(t, report.Client.Port(), now); t.described.Allowed {
				r.allowed++
			}
		}
	} else if t := r.totalOf(report.ID, k); t != nil {
		delete(r.open, report.ID)
		r.touchClosed(t, now)
		t.sent, t.received = t.sent+report.Sent, t.received+report.Received
		r.addEvent(event{time: now, total: t.serial, sourcePort: report.Client.Port(), ended: true, sent: report.Sent, received: report.Received})
	}
}

// addDrop takes a packet from the drop log. One that was let through has a conntrack entry instead.
func (r *recorder) addDrop(drop agentapi.Drop) {
	if drop.Audit || drop.Trial {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	record := agentapi.FlowRecord{Flow: drop.Flow}
	r.describe(&record)
	// The log knows better who has sent a forged packet, and which rule has denied it.
	record.Flow, record.Allowed, record.Reason, record.HostEndpoint = drop.Flow, false, drop.Reason, drop.HostEndpoint
	if record.SourcePort = 0; drop.Reason == "ingress" {
		record.Ingress = drop.Decider
	} else {
		record.Egress, record.Ingress = drop.Decider, agentapi.Decider{}
	}
	t := r.totalFor(key{
		client: drop.From.Address, server: netip.AddrPortFrom(drop.To.Address, drop.Port), protocol: drop.Protocol,
		icmp: [2]uint8{drop.ICMPType, drop.ICMPCode}, network: drop.Network, denial: drop.Reason,
	}, record, drop.Time)
	recent := t.deniedPorts[:min(t.connections, uint64(len(t.deniedPorts)))]
	if drop.Time.Sub(t.last) < retransmissionTime && slices.Contains(recent, drop.SourcePort) {
		r.touch(t, drop.Time)
		return
	}
	t.deniedPorts[t.connections%uint64(len(t.deniedPorts))] = drop.SourcePort
	r.start(t, drop.SourcePort, drop.Time)
	r.denied++
}

// usage is what conntrack's present entries add to a total.
type usage struct{ open, sent, received uint64 }

// list returns the totals, oldest first, with the entries that each walks through. A connection that is open is always among
// them, even if it started before the agent did, unless there are more kinds of those than the buffer holds.
func (r *recorder) list(each func(func(conntrack.Report)) error) (records []agentapi.FlowRecord, _ error) {
	present, started, full := map[uint32]usage{}, time.Now(), false
	err := each(func(report conntrack.Report) {
		r.mu.Lock()
		defer r.mu.Unlock()
		k, now := keyOf(report.Entry), time.Now()
		t := r.totalOf(report.ID, k)
		if t == nil && report.Open && !full {
			if record, here := r.describeKey(k, report.Client.Port()); here && r.hasRoomAfter(started) {
				t = r.totalFor(k, record, now)
			} else if here {
				r.since = now // To make room for it would only lose another that is open.
				full = true
			}
		}
		if t == nil {
			return
		}
		sum := present[t.serial]
		if sum.sent, sum.received = sum.sent+report.Sent, sum.received+report.Received; report.Open {
			sum.open++
			r.touch(t, now)
		} else {
			r.touchClosed(t, now)
		}
		present[t.serial] = sum
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	for place := r.byUse.Back(); place != nil; place = place.Prev() {
		t := place.Value.(*total)
		record, sum := t.record(), present[t.serial]
		record.Open, record.Connections = sum.open, max(record.Connections, sum.open)
		record.Sent, record.Received = record.Sent+sum.sent, record.Received+sum.received
		records = append(records, record)
	}
	slices.SortStableFunc(records, func(a, b agentapi.FlowRecord) int { return a.Time.Compare(b.Time) })
	return records, err
}
