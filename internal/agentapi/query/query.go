// Package query has the messages between kubectl-cleat and the commands that it runs in pods. It builds on any system.
//
// A query is the command `/cleat query NAME` in an agent's pod. It reads any request from its input, and writes Answers. No query
// changes the node, so the chart's read-only role may run them all.
package query

import (
	"encoding/json"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// Command is the name of the command. The chart's admission policy has it too.
const Command = "query"

// Name names a query.
type Name string

// The queries.
const (
	// Status is answered with a NodeStatus. Doctor is too, and has the agent ping all of its peers in place of a sample.
	Status Name = "status"
	Doctor Name = "doctor"
	// Attachments and Events take a Scope, and are answered with Rows.
	Attachments Name = "ps"
	Events      Name = "events"
	// Inspect takes the argument of `cleat inspect`, and is answered with Rows that have a line of text in each cell.
	Inspect Name = "inspect"
	// Explain and Flows are the agent's requests. FollowFlows is answered again and again, until the caller has gone.
	Explain     Name = "explain"
	Flows       Name = "flows"
	FollowFlows Name = "follow-flows"
	// Bundle is answered with the bytes of the doctor's report.
	Bundle Name = "bundle"
)

// MaxRequestBytes limits the size of a request.
const MaxRequestBytes = 2 << 20

// Answer has a body, an error, or both.
type Answer[T any] struct {
	Body  T      `json:"body"`
	Error string `json:"error,omitempty"`
}

// Scope selects rows. Its zero value selects all.
type Scope struct {
	// Namespace is that of the rows' pods. An event that concerns no container is in every namespace.
	Namespace string `json:"namespace,omitempty"`
	// Within and Last limit the events by their age and their number.
	Within time.Duration `json:"within,omitempty"`
	Last   int           `json:"last,omitempty"`
}

// Row is one thing as the node's own command prints it: in a table, and with --json.
type Row struct {
	Time   time.Time                  `json:"time,omitzero"`
	Cells  []string                   `json:"cells"`
	Object map[string]json.RawMessage `json:"object"`
}

// The columns of the rows.
var (
	AttachmentColumns = []string{"CONTAINER", "POD", "NETWORK", "INTERFACE", "ADDRESSES", "PORTS", "AGE", "STATE"}
	EventColumns      = []string{"EVENT", "BY", "CONTAINER", "POD", "NETWORK", "DETAIL"}
)

// NodeStatus is a node's health. Its size does not grow with the cluster's.
type NodeStatus struct {
	Version string          `json:"version"`
	Agent   agentapi.Status `json:"agent"`
	// PolicyLag is how far the agent may be behind the API server, by the node's own clock.
	PolicyLag    time.Duration    `json:"policyLag,omitempty"`
	RoutedPeers  int              `json:"routedPeers"`
	RefusedPeers int              `json:"refusedPeers"`
	SessionsUp   int              `json:"bgpSessionsUp"`
	SessionsDown int              `json:"bgpSessionsDown"`
	Ranges       []agentapi.Range `json:"ranges,omitempty"`
	Findings     []Finding        `json:"findings,omitempty"`
}

// Finding is one of the doctor's.
type Finding struct {
	Level   string `json:"level"`
	Topic   string `json:"topic"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
}

// The levels of findings.
const (
	Problem = "problem"
	Note    = "note"
	OK      = "ok"
)
