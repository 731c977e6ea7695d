package policy

import (
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Forged is the reason for denying a packet whose source address is not its sender's. The other two reasons are the directions.
const Forged = "forged"

// Settings is what a node's rules depend on, besides the cluster.
type Settings struct {
	// Families are those that pods have.
	Families []kernel.Family
	// TunnelPorts are those of a tunnel that does not authenticate the source of the packets inside.
	TunnelPorts []uint16
	// IPIP says that the nodes have such a tunnel of that protocol.
	IPIP bool
	// Bridges says that the kernel can filter on a bridge's ports.
	Bridges bool
	// Secondary says that the cluster can have policies for secondary networks.
	Secondary bool
	// With Audit, nothing is dropped. With KeepConnections, a connection that has started is never cut.
	Audit, KeepConnections bool
	Snooping               Snooping
	Host                   HostSettings
}

// Snooping is what the kernel has for rules with domains.
type Snooping struct {
	Queue QueueKind
	// Deletes says that a rule can delete a set's element.
	Deletes bool
	// Labels says that the kernel has conntrack labels.
	Labels bool
}

// QueueKind is the statement that passes a packet to the agent.
type QueueKind int

// With NoQueue, a domain matches nothing.
const (
	NoQueue QueueKind = iota
	NativeQueue
	XTablesQueue
)

// Cuts reports whether a connection ends once a change forbids it.
func (s Settings) Cuts() bool { return !s.Audit && !s.KeepConnections }
