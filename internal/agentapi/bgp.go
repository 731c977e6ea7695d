package agentapi

import (
	"net/netip"
	"time"
)

// ListSessions is answered with a Session for each of the node's BGP peers, in the order of their addresses.
const ListSessions Op = "bgp-sessions"

// Session is a BGP session that the node should have.
type Session struct {
	Peer netip.Addr `json:"peer"`
	AS   uint32     `json:"as"`
	// Node is the peer's name, if it is a node. BGPPeer is empty for a session of the node mesh.
	Node    string       `json:"node,omitempty"`
	BGPPeer string       `json:"bgpPeer,omitempty"`
	State   SessionState `json:"state"`
	// Since is when it last came up or went down.
	Since time.Time `json:"since,omitzero"`
	// Reason says why it is down, and Fix what may help.
	Reason string `json:"reason,omitempty"`
	Fix    string `json:"fix,omitempty"`
	// Routes counts the peer's paths that have passed the filters.
	Routes int `json:"routes"`
}

// SessionState is Established, or else the kind of reason why a session is down.
type SessionState string

// The states.
const (
	Established SessionState = "established"
	// Connecting means that no attempt has ended yet. Passive means that the peer is the one to connect, and has not.
	Connecting SessionState = "connecting"
	Passive    SessionState = "passive"
	// NotStarted means that something is missing, such as the Secret with the password.
	NotStarted        SessionState = "not-started"
	ConnectionRefused SessionState = "refused"
	TimedOut          SessionState = "timed-out"
	Unreachable       SessionState = "unreachable"
	// WrongPassword is a time-out of a session with a password. The kernel drops a wrongly signed segment in silence.
	WrongPassword SessionState = "wrong-password"
	WrongAS       SessionState = "wrong-as"
	// Closed means that either end has closed the connection.
	Closed SessionState = "closed"
)
