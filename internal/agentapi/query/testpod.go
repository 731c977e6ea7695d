package query

import "time"

// TestPodCommand is what the pods of `kubectl cleat test` run. With the argument "serve" it answers at TestPort. With "send" it
// reads Attempts from its input, and writes an Answer with an Outcome for each.
const TestPodCommand = "test-pod"

// TestPort is the port of those pods, in TCP and UDP.
const TestPort = 9472

// Method is how an attempt reaches its target.
type Method string

// The methods. All but Connect and Resolve need one of the test's pods at the other end.
const (
	TCP Method = "tcp"
	UDP Method = "udp"
	// FullSize sends a datagram that fills the pod's MTU and must not be fragmented, and gets one of that size back.
	FullSize Method = "full-size"
	Connect  Method = "connect"
	Resolve  Method = "resolve"
)

// Attempt is a thing for a pod to try.
type Attempt struct {
	Method Method `json:"method"`
	// Target is HOST:PORT, or the name to resolve.
	Target string `json:"target"`
	// NotFrom names a pod whose answer does not count.
	NotFrom string `json:"notFrom,omitempty"`
	// Timeout is how long to keep trying.
	Timeout time.Duration `json:"timeout"`
}

// Outcome is the result of an attempt.
type Outcome struct {
	Error string `json:"error,omitempty"`
	// Server is the name of the pod that has answered. Addresses are those that a name has.
	Server    string   `json:"server,omitempty"`
	Addresses []string `json:"addresses,omitempty"`
	// Size is that of a FullSize packet.
	Size int `json:"size,omitempty"`
}
