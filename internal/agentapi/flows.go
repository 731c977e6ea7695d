package agentapi

import (
	"encoding/json"
	"net/netip"
	"strings"
	"time"
)

// The requests about the connections of the node's pods. Each takes a FlowsRequest, and is answered with Flows.
const (
	// ListFlows gives the totals of each kind of connection.
	ListFlows Op = "flows"
	// FollowFlows gives the single connections that start or end. It waits a little for the first.
	FollowFlows Op = "follow-flows"
)

// FlowsRequest asks for the records that pass a filter.
type FlowsRequest struct {
	FlowFilter
	// After is the Cursor of the last answer to FollowFlows, or zero to start now.
	After uint64 `json:"after,omitempty"`
	// Labels asks for the pods' labels.
	Labels bool `json:"labels,omitempty"`
	// Proposed is as in a Question.
	Proposed []json.RawMessage `json:"proposed,omitempty"`
}

// Flows is some of a node's records, and how complete those are.
type Flows struct {
	Records []FlowRecord `json:"records"`
	// Since is the time from which the node has kept every kind of connection that it has seen.
	Since time.Time `json:"since"`
	// Lost counts the starts and ends of connections that the node has missed, and Unlogged the denied packets.
	Lost     uint64 `json:"lost"`
	Unlogged uint64 `json:"unlogged"`
	// Cursor is for the next FollowFlows. Skipped counts the events that this one has asked too late for.
	Cursor  uint64 `json:"cursor,omitempty"`
	Skipped uint64 `json:"skipped,omitempty"`
}

// FlowRecord is one connection, or the total of all that differ only in their source port.
type FlowRecord struct {
	// Time is when the last one was seen, and First when the first was.
	Time  time.Time `json:"time"`
	First time.Time `json:"first,omitzero"`
	// Event is "start" or "end" for a single connection.
	Event string `json:"event,omitempty"`
	// Node is where it was seen. ClientHere and ServerHere say which ends are that node's pods.
	Node       string `json:"node,omitempty"`
	ClientHere bool   `json:"clientHere,omitempty"`
	ServerHere bool   `json:"serverHere,omitempty"`
	// FromNode says that the client is that node itself.
	FromNode bool `json:"fromNode,omitempty"`
	Flow
	// Dialled is what the client connected to, if that was translated. Service names it, as NAMESPACE/NAME.
	Dialled netip.AddrPort `json:"dialled,omitzero"`
	Service string         `json:"service,omitempty"`

	Allowed bool `json:"allowed"`
	// Reason is as in a Drop. With Audit, the connection was let through all the same.
	Reason       string  `json:"reason,omitempty"`
	Audit        bool    `json:"audit,omitempty"`
	HostEndpoint string  `json:"hostEndpoint,omitempty"`
	Egress       Decider `json:"egress,omitzero"`
	Ingress      Decider `json:"ingress,omitzero"`

	// Connections counts them, and Open those that have not closed. Sent and Received are the client's bytes, with headers.
	Connections uint64 `json:"connections,omitempty"`
	Open        uint64 `json:"open,omitempty"`
	Sent        uint64 `json:"sent"`
	Received    uint64 `json:"received"`

	FromLabels map[string]string `json:"fromLabels,omitempty"`
	ToLabels   map[string]string `json:"toLabels,omitempty"`
	// Proposed is the verdict under the request's policies. It is nil if one of the pods has gone, or on a secondary network.
	Proposed *Explanation `json:"proposed,omitempty"`
}

// FlowFilter selects records. Its zero value selects all.
type FlowFilter struct {
	// Namespace is that of either end.
	Namespace string `json:"namespace,omitempty"`
	// From, To and Either name an end. Each is the start of a pod's or a Service's NAMESPACE/NAME, an address or a network.
	From     string `json:"from,omitempty"`
	To       string `json:"to,omitempty"`
	Either   string `json:"either,omitempty"`
	Protocol string `json:"protocol,omitempty"`
	// Port is the server's, before or after translation.
	Port uint16 `json:"port,omitempty"`
	// Verdict is "allowed" or "denied". A connection that only audit mode has let through counts as both.
	Verdict string `json:"verdict,omitempty"`
	// Within leaves out what was last seen longer ago.
	Within time.Duration `json:"within,omitempty"`
}

// Matches reports whether a record passes the filter.
func (f FlowFilter) Matches(r *FlowRecord) bool {
	from := func(word string) bool { return namesEnd(word, r.From) }
	to := func(word string) bool {
		return namesEnd(word, r.To) || namesEnd(word, End{Address: r.Dialled.Addr(), Pod: r.Service})
	}
	return from(f.From) && to(f.To) && (from(f.Either) || to(f.Either)) &&
		(f.Namespace == "" || from(f.Namespace+"/") || to(f.Namespace+"/")) &&
		(f.Protocol == "" || f.Protocol == string(r.Protocol)) && (f.Port == 0 || f.Port == r.Port || f.Port == r.Dialled.Port()) &&
		(f.Verdict != "allowed" || r.Allowed) && (f.Verdict != "denied" || r.Reason != "") &&
		(f.Within == 0 || time.Since(r.Time) <= f.Within)
}

func namesEnd(word string, end End) bool {
	if word == "" {
		return true
	} else if addr, err := netip.ParseAddr(word); err == nil {
		return addr == end.Address
	} else if network, err := netip.ParsePrefix(word); err == nil {
		return network.Contains(end.Address)
	}
	return strings.HasPrefix(end.Pod, word)
}
