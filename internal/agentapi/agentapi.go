// Package agentapi is the agent's socket: its messages, and the client. A
// connection carries one request and one answer, each in JSON.
//
// The messages that kubectl-cleat prints build on any system. The rest needs Linux.
package agentapi

import (
	"fmt"
	"net/netip"
	"time"
)

// Op names a request.
type Op string

// The requests.
const (
	// GetStatus is answered with a Status.
	GetStatus Op = "status"
	// ListPeers is answered with the nodes, the local one first. ProbePeers also fills in their Probes.
	ListPeers  Op = "peers"
	ProbePeers Op = "probe"
	// SamplePeers is ProbePeers for only a few of the nodes, so that all nodes of a large cluster can ask at once.
	SamplePeers Op = "probe-sample"
)

// Status is the agent's health.
type Status struct {
	// Overlay says that the agent runs an overlay. Backend is empty until the overlay is up.
	Overlay bool   `json:"overlay,omitempty"`
	Backend string `json:"backend,omitempty"`
	// BackendChange is nil unless the node is changing from one back end to another. Backend is then the new one.
	BackendChange *BackendChange `json:"backendChange,omitempty"`
	// Unready has the reasons why the node cannot serve pods. Troubles has the failures that do not stop it from serving them.
	Unready  []string `json:"unready,omitempty"`
	Troubles []string `json:"troubles,omitempty"`
	// Consequences repeats the lines above that only follow from another line, or from the loss of Contact.
	Consequences []string `json:"consequences,omitempty"`
	// NoSubnet says that the cluster has no subnet for the node, so that other nodes have no route to it.
	NoSubnet bool `json:"noSubnet,omitempty"`
	// Policy is "enforced" or "audit", and empty for an agent that does not follow NetworkPolicy.
	Policy string `json:"policy,omitempty"`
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
