//go:build linux

package agentapi

import (
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The requests about Calico's pools. Only an agent with --calico answers them.
const (
	// Assign takes an AssignRequest, and is answered with addresses. Release takes a ReleaseRequest.
	Assign  Op = "assign"
	Release Op = "release"
	// ListAssignments takes a network's name, and is answered with the Assignments of this node's containers there.
	ListAssignments Op = "assignments"
	// GetNamespace takes a namespace's name, and is answered with those of its annotations that are Calico's.
	GetNamespace Op = "namespace"
)

// AssignRequest asks for one address of each of some families.
type AssignRequest struct {
	Key ledger.Key `json:"key"`
	Pod ledger.Pod `json:"pod"`
	// Families, if empty, stands for those in which the pod has a pool.
	Families []kernel.Family `json:"families,omitempty"`
	// Pools has names or ranges. With none, the pools' own selectors decide.
	Pools kernel.PerFamily[[]string] `json:"pools,omitzero"`
	// Fixed has the addresses that the container must get.
	Fixed kernel.PerFamily[netip.Addr] `json:"fixed,omitzero"`
}

// ReleaseRequest frees an attachment's addresses. One that it does not name stays for as long as the host routes it to a container.
type ReleaseRequest struct {
	Key ledger.Key `json:"key"`
	ledger.Assigned
}

// Assignment is an address of a container. The key has no interface if Calico's own plugin has asked for it.
type Assignment struct {
	Key     ledger.Key `json:"key"`
	Pod     ledger.Pod `json:"pod"`
	Address netip.Addr `json:"address"`
	Since   time.Time  `json:"since"`
}
