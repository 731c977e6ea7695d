// Package traffic turns the nodes' flows into a view of the cluster: merged records, workloads, policies and a graph. It is pure.
package traffic

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/ipproto"
)

// connection is what the client's node and the server's node both see.
type connection struct {
	client, server     netip.AddrPort
	protocol           ipproto.Name
	icmpType, icmpCode uint8
	network, event     string
	allowed            bool
}

func connectionOf(r agentapi.FlowRecord) connection {
	return connection{
		netip.AddrPortFrom(r.From.Address, r.SourcePort), netip.AddrPortFrom(r.To.Address, r.Port),
		r.Protocol, r.ICMPType, r.ICMPCode, r.Network, r.Event, r.Allowed,
	}
}

// mirrors reports whether two records of one connection are the client's node's and the server's node's, in any order.
// An address can pass to another pod, so they must not disagree about a name.
func mirrors(a, b agentapi.FlowRecord) bool {
	agree := func(a, b agentapi.End) bool { return a.Pod == "" || b.Pod == "" || a.Pod == b.Pod }
	return a.ClientHere != a.ServerHere && b.ClientHere == a.ServerHere && b.ServerHere == a.ClientHere && agree(a.From, b.From) && agree(a.To, b.To)
}

// combine takes from each of two nodes' records what that node knows best.
func combine(client, server agentapi.FlowRecord) agentapi.FlowRecord {
	if server.ClientHere {
		client, server = server, client
	}
	r := client
	r.Node, r.ServerHere = client.Node+","+server.Node, true
	r.To.Pod, r.ToLabels, r.Ingress = cmp.Or(server.To.Pod, client.To.Pod), server.ToLabels, server.Ingress
	r.Reason, r.Audit = cmp.Or(client.Reason, server.Reason), client.Audit || server.Audit
	r.Connections, r.Open = max(client.Connections, server.Connections), max(client.Open, server.Open)
	r.Sent, r.Received = max(client.Sent, server.Sent), max(client.Received, server.Received)
	if server.First.Before(r.First) {
		r.First = server.First
	}
	if server.Time.After(r.Time) {
		r.Time = server.Time
	}
	return r
}

// Merge makes one record of each total that two nodes have, and sorts them by the time that they were last seen.
//
// The client's node has a total for each address that was dialled, and the server's node has one for them all.
func Merge(records []agentapi.FlowRecord) []agentapi.FlowRecord {
	ofServers := map[connection][]int{}
	for i, r := range records {
		if !r.ClientHere {
			ofServers[connectionOf(r)] = append(ofServers[connectionOf(r)], i)
		}
	}
	clientsOf, serverOf := map[int]int{}, map[int]int{}
	for i, r := range records {
		for _, j := range ofServers[connectionOf(r)] {
			if r.ClientHere && mirrors(r, records[j]) {
				clientsOf[j], serverOf[i] = clientsOf[j]+1, j
			}
		}
	}
	all := []agentapi.FlowRecord{}
	for i, r := range records {
		if j, paired := serverOf[i]; paired {
			server := records[j]
			if clientsOf[j] > 1 {
				server.Connections, server.Open, server.Sent, server.Received, server.First, server.Time = 0, 0, 0, 0, r.First, r.Time
			}
			all = append(all, combine(r, server))
		} else if clientsOf[i] == 0 {
			all = append(all, r)
		}
	}
	slices.SortStableFunc(all, func(a, b agentapi.FlowRecord) int { return a.Time.Compare(b.Time) })
	return all
}

// LiveMerger makes one record of each start or end that two nodes report.
type LiveMerger struct {
	queue []*held
	// waiting has the records that another node may yet report, whether or not they have been taken.
	waiting map[connection]*held
	// taken has those that have been, oldest first.
	taken []*held
}

type held struct {
	agentapi.FlowRecord
	arrived time.Time
}

const (
	// holdTime is how long a record waits for the other node's.
	holdTime = 500 * time.Millisecond
	// memoryTime is how long the other node's is then left out. Each node's kernel ends a connection in its own time.
	memoryTime = 2 * time.Minute
)

// NewLiveMerger returns an empty one.
func NewLiveMerger() *LiveMerger { return &LiveMerger{waiting: map[connection]*held{}} }

// Add takes records that have just arrived.
func (m *LiveMerger) Add(records []agentapi.FlowRecord, now time.Time) {
	for _, r := range records {
		at := connectionOf(r)
		if other := m.waiting[at]; other != nil && mirrors(other.FlowRecord, r) {
			other.FlowRecord = combine(other.FlowRecord, r)
			delete(m.waiting, at)
			continue
		}
		m.waiting[at] = &held{r, now}
		m.queue = append(m.queue, m.waiting[at])
	}
}

// Take returns the records that have waited long enough.
func (m *LiveMerger) Take(now time.Time) (ready []agentapi.FlowRecord) {
	for ; len(m.queue) > 0 && now.Sub(m.queue[0].arrived) >= holdTime; m.queue = m.queue[1:] {
		ready, m.taken = append(ready, m.queue[0].FlowRecord), append(m.taken, m.queue[0])
	}
	for ; len(m.taken) > 0 && now.Sub(m.taken[0].arrived) >= memoryTime; m.taken = m.taken[1:] {
		if at := connectionOf(m.taken[0].FlowRecord); m.waiting[at] == m.taken[0] {
			delete(m.waiting, at)
		}
	}
	return ready
}
