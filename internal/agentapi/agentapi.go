// Package agentapi is the agent's socket: its messages, and the client. A
// connection carries one request and one answer, each in JSON.
package agentapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cleatnet/cleat/internal/cni"
)

// SocketPath returns the socket in the ledger's run directory.
func SocketPath(runDir string) string { return filepath.Join(runDir, "agent.sock") }

// Op names a request.
type Op string

// The requests.
const (
	// GetStatus is answered with a Status.
	GetStatus Op = "status"
	// ListPeers is answered with the nodes, the local one first. ProbePeers also fills in their Probes.
	ListPeers  Op = "peers"
	ProbePeers Op = "probe"
)

// Request is a question for the agent.
type Request struct {
	Op   Op              `json:"op"`
	Body json.RawMessage `json:"body,omitempty"`
	// Timeout is how long the agent may work on the request. The caller waits a little longer, to hear why it failed.
	Timeout time.Duration `json:"patience"`
}

// Answer has a body, or an error with its CNI code.
type Answer struct {
	Body  json.RawMessage `json:"body,omitempty"`
	Error string          `json:"error,omitempty"`
	Code  cni.Code        `json:"code,omitempty"`
	Kind  string          `json:"kind,omitempty"`
}

// Status is the agent's health.
type Status struct {
	// Overlay says that the agent runs an overlay. Backend is empty until the overlay is up.
	Overlay bool   `json:"overlay,omitempty"`
	Backend string `json:"backend,omitempty"`
	// Unready has the reasons why the node cannot serve pods. Troubles has the failures that do not stop it from serving them.
	Unready  []string `json:"unready,omitempty"`
	Troubles []string `json:"troubles,omitempty"`
	// Consequences repeats the lines above that only follow from another line, or from the loss of Contact.
	Consequences []string `json:"consequences,omitempty"`
	// NoSubnet says that the cluster has no subnet for the node, so that other nodes have no route to it.
	NoSubnet bool `json:"noSubnet,omitempty"`
	// Contact is nil for an agent with no access to Kubernetes.
	Contact *Contact `json:"contact,omitempty"`
}

// Contact says how current the agent's knowledge of a Kubernetes cluster is.
type Contact struct {
	// Last is the time up to which the agent has seen every change in the API server. It is zero until the first list.
	Last time.Time `json:"last,omitzero"`
	// Lost, if set, says why the agent is falling behind.
	Lost string `json:"lost,omitempty"`
}

func (c Contact) String() string {
	text := "the last contact with the API server was at " + c.Last.Local().Format(time.DateTime)
	if c.Last.IsZero() {
		text = "there has been no contact with the API server"
	} else {
		text += fmt.Sprintf(", %s ago", time.Since(c.Last).Round(time.Second))
	}
	if c.Lost != "" {
		text += " (" + c.Lost + ")"
	}
	return text
}

// PeerState says whether packets are sent to a node.
type PeerState string

// The states.
const (
	Self    PeerState = "self"
	Routed  PeerState = "routed"
	Refused PeerState = "refused"
)

// CalicoBackend starts the name of the back end in Calico's network. The pools' encapsulations follow.
const CalicoBackend = "calico/"

// Peer is a node of the cluster.
type Peer struct {
	Name      string         `json:"name"`
	Subnets   []netip.Prefix `json:"subnets"`
	Addresses []netip.Addr   `json:"addresses"`
	Backend   string         `json:"backend"`
	State     PeerState      `json:"state"`
	// Overlay is the subnet file of the node's overlay, on a host that has several.
	Overlay string `json:"overlay,omitempty"`
	// Reason says why it is refused.
	Reason string `json:"reason,omitempty"`
	// Probes has one result for each address family.
	Probes []Probe `json:"probes,omitempty"`
	// Sessions are the local node's BGP sessions. Only `cleat peers` fills them in.
	Sessions []Session `json:"sessions,omitempty"`
}

// Verdict is what probing a peer found.
type Verdict string

// The verdicts.
const (
	Reachable Verdict = "reachable"
	// Blocked means that the peer answers at its own address, but not through the tunnel.
	Blocked Verdict = "blocked"
	// SmallMTU means that small packets arrive, but not the largest that pods send.
	SmallMTU Verdict = "small-mtu"
	// Silent means that the peer answers no ping.
	Silent Verdict = "silent"
)

// Probe is the outcome for one of a peer's addresses.
type Probe struct {
	Address netip.Addr `json:"address"`
	Verdict Verdict    `json:"verdict"`
	// Port is the tunnel's, if there is one.
	Port uint16 `json:"port,omitempty"`
	// NeededMTU is the size of the largest packet between the nodes. With SmallMTU, PathMTU is the largest size that arrived.
	NeededMTU int `json:"neededMTU"`
	PathMTU   int `json:"pathMTU,omitempty"`
}

// ErrNoAgent means that nobody listens on the socket.
var ErrNoAgent = errors.New("cleatd is not running on this host")

// ErrForeign means that what listens on the socket is not Cleat's.
var ErrForeign = errors.New("another program listens there")

// AwaitRestart waits a while for an agent that was killed, which shows by the socket that it has left.
// After a runtime's crash all pods start at once, and a kubelet would retry a failed one only much later.
func AwaitRestart(runDir string) {
	killed := false
	for deadline := time.Now().Add(Timeout); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: SocketPath(runDir)})
		if err == nil {
			_ = conn.Close()
			return
		} else if killed = killed || errors.Is(err, syscall.ECONNREFUSED); !killed {
			return
		}
	}
}

// Ask sends a request with a body, which may be nil, and waits for the answer until the timeout.
func Ask[T any](runDir string, op Op, body any, timeout time.Duration) (T, error) {
	return askAt[T](SocketPath(runDir), op, body, timeout)
}

func askAt[T any](socket string, op Op, body any, timeout time.Duration) (result T, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return result, cni.TryAgainLater.Errorf("%w", ErrNoAgent)
	} else if err != nil {
		return result, cni.TryAgainLater.Errorf("reach cleatd: %w", err)
	}
	defer conn.Close()
	var answer Answer
	request, err := encode(op, body, timeout)
	if err == nil {
		err = conn.SetDeadline(time.Now().Add(timeout + time.Second))
	}
	if err == nil {
		// The line break makes an HTTP server, such as the reference DHCP daemon, refuse the request at once.
		_, err = conn.Write(append(request, '\n'))
	}
	if err == nil {
		err = json.NewDecoder(conn).Decode(&answer)
	}
	if _, foreign := errors.AsType[*json.SyntaxError](err); foreign {
		return result, cni.TryAgainLater.Errorf("%s: %w", socket, ErrForeign)
	} else if err != nil {
		return result, cni.TryAgainLater.Errorf("cleatd did not answer: %w", err)
	}
	return open[T](answer)
}

func encode(op Op, body any, timeout time.Duration) ([]byte, error) {
	return json.Marshal(Request{op, cni.JSON(body), timeout})
}
